"""Data frames of numbers that a dense or a sparse input reads, whose columns are matched by name."""

from ranvier.data import Data
from ranvier.data.preprocessor import Names
from ranvier.errors import InputError

_MOST_NAMES_SHOWN = 5


def find_names(data: Data) -> Names | None:
    columns = _list_columns(data)
    return Names(names=tuple(map(str, columns))) if columns else None


def find_target_names(target: Data) -> Names | None:
    names = find_names(target)
    return names if names and len(names.names) > 1 else None


def match_columns(data: Data, trained: object) -> Data:
    """A frame with just the model's columns, in the model's order. Other data is read by position."""
    found = find_names(data)
    if not (found and isinstance(trained, Names)) or found == trained:
        return data
    names, wanted = found.names, trained.names
    columns = dict(zip(names, _list_columns(data), strict=True))
    if missing := [name for name in wanted if name not in columns]:
        if len(missing) == len(wanted) and (_are_positions(names) or _are_positions(wanted)):
            return data
        listed = ", ".join(map(repr, missing[:_MOST_NAMES_SHOWN]))
        raise InputError(
            f"the data frame lacks {len(missing)} of the columns that the model was trained on, such as "
            f"{listed}; rename its columns, or give an array, which is read by position"
        )
    if len(columns) < len(names) or len(set(wanted)) < len(wanted):
        raise InputError(
            "columns with the same name cannot be matched to the model's columns; give only the columns used "
            "in training, in the same order"
        )
    chosen = [columns[name] for name in wanted]
    return data.select(chosen) if hasattr(type(data), "column_names") else data[chosen]


def _list_columns(data: Data) -> list[object]:
    if hasattr(type(data), "collect"):
        raise InputError("the data frame is lazy; give the result of its collect()")
    # Arrow's `columns` are the values.
    return list(data.column_names if hasattr(type(data), "column_names") else getattr(data, "columns", ()))


def _are_positions(names: tuple[str, ...]) -> bool:
    """Whether these are the default names that pandas and Polars give to an array's columns."""
    return all(name in (f"{at}", f"column_{at}") for at, name in enumerate(names))
