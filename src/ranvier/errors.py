"""The errors that are reported to users as one message, without a traceback."""


class RanvierError(Exception):
    """The base of Ranvier's own errors."""


class InputError(RanvierError, ValueError):
    """Bad data, a bad recipe or bad usage. The message names the place and the cause."""


class TrainingError(RanvierError, RuntimeError):
    """A run that started and could not go on, such as one that diverged."""


def share(error: BaseException) -> None:
    """Mark an error that every MPI rank raises, so that only the first reports it."""
    vars(error)["on_every_rank"] = True


def is_shared(error: BaseException) -> bool:
    return "on_every_rank" in vars(error)
