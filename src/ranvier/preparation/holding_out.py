"""Validation on the last rows, for data that lies in time order."""

from ranvier.data import Source
from ranvier.data.source import Wrapper, digest
from ranvier.errors import InputError
from ranvier.samples import Samples


def held_out_rows(name: str, rows: int, share: float) -> int:
    if not 0 < share < 1:
        raise InputError(f"the validation fraction must be above 0 and below 1, not {share}")
    held_out = round(share * rows)
    if not 0 < held_out < rows:
        raise InputError(
            f"a validation fraction of {share} of the {rows} rows of {name} leaves "
            f"none to {'train' if held_out else 'validate'} on"
        )
    return held_out


def split_off_last(source: Source, share: float) -> tuple[Source, Source]:
    if not source.counted:
        raise InputError(
            f"{source.name}: valid_last needs a known number of rows, so neither a packed format nor a "
            "filter; give the last file as --valid"
        )
    cut = source.rows - held_out_rows(source.name, source.rows, share)
    return _Rows(source, 0, cut), _Rows(source, cut, source.rows)


class _Rows(Wrapper):
    def __init__(self, inner: Source, start: int, stop: int) -> None:
        super().__init__(inner)
        self._start, self.rows = start, stop - start

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        return self.inner.read(self._start + start, self._start + stop, out)

    def place(self, row: int, *, of_target: bool = False) -> str:
        return self.inner.place(self._start + row, of_target=of_target)

    @property
    def fingerprint(self) -> str:
        return digest(self.inner.fingerprint, self._start, self.rows)
