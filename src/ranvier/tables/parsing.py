"""SQL that reads a table's cells as numbers, days, categories and words.

A number or a date is NaN where it is missing, and infinite where it cannot be read.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ranvier.errors import InputError
from ranvier.recipe import TableInput
from ranvier.tables import spellings
from ranvier.tables.table import Table, literal, literals

Mark = Literal[".", ","]

_NAN, _BAD = "'nan'::DOUBLE", "'inf'::DOUBLE"
_OFFSET = r"(:\d\d(?:\.\d+)?) ?([-+])(\d\d):?(\d\d)?$"
_ZONE_NAME = r"(:\d\d(?:\.\d+)?) [A-Za-z_/]{3,}$"
_WORD = r"[\pL\pN\pM]+(?:['’][\pL\pN\pM]+)*|[!?\p{So}]"  # noqa: RUF001


def is_missing(position: int, settings: TableInput, words: Sequence[str] = spellings.MISSING) -> str:
    listed = literals([*words, *(word.strip().lower() for word in settings.missing)])
    return f"coalesce({_folded(position)} IN ({listed}), true)"


def _folded(position: int) -> str:
    """A column of whole numbers turns into floats when a data frame gives it a missing value."""
    cell = f"lower(trim(nfc_normalize(c{position}::VARCHAR)))"
    whole = rf"regexp_replace({cell}, '^(-?\d+)\.0+$', '\1')"
    return f"CASE WHEN contains(c{position}::VARCHAR, '.0') THEN {whole} ELSE {cell} END"


def category(position: int, settings: TableInput, missing: Sequence[str] = spellings.MISSING) -> str:
    return f"CASE WHEN {is_missing(position, settings, missing)} THEN '' ELSE {_folded(position)} END"


def plain_number(table: Table, position: int, decimal: Mark = ".") -> str:
    """NULL for a cell that holds anything else, grouped digits included."""
    cell = f"c{position}"
    number = f"try_cast({cell} AS DOUBLE)"
    if not table.is_text[position]:
        return number
    if decimal == ",":
        number = f"if(contains({cell}, '.'), NULL, try_cast(replace({cell}, ',', '.') AS DOUBLE))"
    return f"if(contains({cell}, '_'), NULL, {number})"  # DuckDB would read the code 12_3 as 123


def index_among(expression: str, values: Sequence[str]) -> str:
    """-1 for any other value."""
    return f"coalesce(enum_code(try_cast({expression} AS ENUM({literals(values)})))::INTEGER, -1)"


def hashed(expression: str) -> str:
    """MD5, because DuckDB's own hash may change with its version, and a model must outlive that."""
    return f"md5_number_lower({expression})"


def words(position: int, settings: TableInput) -> str:
    return f"regexp_extract_all({category(position, settings)}, {literal(_WORD)})"


def each_label(position: int, relation: str) -> str:
    """A relation with a row for each of the labels that a cell lists."""
    return f"(SELECT number, unnest(string_split(c{position}::VARCHAR, ' ')) AS c{position} FROM {relation})"


@dataclass(frozen=True)
class Notation:
    """How one table writes numbers and dates. `day_first` is None where no date depends on it."""

    table: Table
    settings: TableInput
    decimal: Mark
    day_first: bool | None

    @classmethod
    def of(
        cls, table: Table, settings: TableInput, numbers: Sequence[int], dates: Sequence[int]
    ) -> "Notation":
        """What the cells show comes first, so that a model can be given files of either kind."""
        decimal = _decimal_mark(table, settings, [at for at in numbers if table.is_text[at]])
        return cls(table, settings, decimal, _day_first(table, settings, dates))

    def number(self, position: int) -> str:
        cell, missing = f"c{position}", f"CASE WHEN {is_missing(position, self.settings)} THEN {_NAN} END"
        plain = plain_number(self.table, position, self.decimal)
        bare, group = _bare(position), "," if self.decimal == "." else "."
        ornamented = (
            f"CASE WHEN regexp_full_match({bare}, {literal(spellings.number_with(self.decimal))}) "
            f"THEN try_cast(replace(replace({bare}, '{group}', ''), ',', '.') AS DOUBLE) "
            f"/ if(contains({cell}::VARCHAR, '%'), 100, 1) END"
        )
        # Nearly all cells are plain, and the rest of a `coalesce` is not computed for those.
        first = [missing, plain] if self.settings.missing else [plain, missing]
        return f"coalesce({', '.join(first)}, {ornamented}, {_BAD})"

    def days(self, position: int) -> str:
        ordered = spellings.DAY_FIRST_DATES if self.day_first else spellings.MONTH_FIRST_DATES
        missing = f"CASE WHEN {is_missing(position, self.settings)} THEN {_NAN} END"
        forms = [
            _year_first(position),
            *(_dated(position, each) for each in (ordered, spellings.PLAIN_DATES)),
        ]
        first, *others = (f"epoch({form}) / 86400" for form in forms)
        leading = [missing, first] if self.settings.missing else [first, missing]
        return f"coalesce({', '.join([*leading, *others])}, {_BAD})"


def _bare(position: int) -> str:
    cell = f"c{position}::VARCHAR"
    single = f"if(regexp_matches({cell}, {literal(spellings.SEVERAL_NUMBERS)}), NULL, {cell})"
    without = f"regexp_replace({single}, {literal(spellings.ORNAMENTS)}, '', 'g')"
    signed = f"replace({without}, '{spellings.MINUS}', '-')"
    return rf"regexp_replace({signed}, {literal(spellings.ACCOUNTING_MINUS)}, '-\1\2')"


def _year_first(position: int) -> str:
    cell = f"trim(c{position}::VARCHAR)"
    dashed = rf"regexp_replace({cell}, '^(\d+)[/.](\d+)[/.]', '\1-\2-')"
    unzoned = rf"regexp_replace({dashed}, '{_ZONE_NAME}', '\1')"  # some versions of DuckDB refuse one
    timestamp = f"coalesce(try_cast({cell} AS TIMESTAMP), try_cast({unzoned} AS TIMESTAMP))"
    # Some versions of DuckDB apply an offset from UTC, and others drop it.
    sign, hours, minutes = (f"regexp_extract({cell}, '{_OFFSET}', {group})" for group in (2, 3, 4))
    offset = f"({sign} || '1')::INTEGER * (60 * {hours}::INTEGER + ('0' || {minutes})::INTEGER)"
    in_utc = rf"try_cast(regexp_replace({dashed}, '{_OFFSET}', '\1') AS TIMESTAMP) - to_minutes({offset})"
    # Some also take PM for the name of a zone, and drop that.
    return (
        f"CASE WHEN regexp_matches({cell}, '^{spellings.YEAR_FIRST}') "
        f"AND NOT regexp_matches({cell}, '(?i)[0-9 ][ap]m$') THEN "
        f"CASE WHEN regexp_matches({cell}, '{_OFFSET}') THEN {in_utc} ELSE {timestamp} END END"
    )


def _dated(position: int, formats: Sequence[str]) -> str:
    return f"try_strptime(trim(c{position}::VARCHAR), [{literals(formats)}])"


def _decimal_mark(table: Table, settings: TableInput, positions: Sequence[int]) -> Mark:
    if not positions:
        return settings.decimal or "."
    has_commas = " , ".join(f"bool_or(contains(c{at}, ','))" for at in positions)
    if settings.decimal != "," and not any(table.fetch(f"SELECT {has_commas} FROM sample")[0]):
        return "."
    point, comma = (f"regexp_full_match(cell, {literal(spellings.number_with(mark))})" for mark in ".,")
    points, commas, doubtful = table.fetch(
        f"SELECT count(*) FILTER ({point} AND NOT {comma}), count(*) FILTER ({comma} AND NOT {point}), "
        f"min(cell) FILTER ({point} AND contains(cell, ',')) "
        f"FROM (SELECT unnest([{', '.join(map(_bare, positions))}]) AS cell FROM sample)"
    )[0]
    if points != commas:
        return "." if points > commas else ","
    if doubtful and not settings.decimal:
        raise InputError(
            f"{table.name}: the comma in {doubtful!r} may be a decimal mark or may group thousands; "
            "name the decimal mark with --set input.decimal=, or --set input.decimal=."
        )
    return settings.decimal or "."


def _day_first(table: Table, settings: TableInput, positions: Sequence[int]) -> bool | None:
    lead, doubtful = 0, None
    for at in positions:
        days, months = (_dated(at, each) for each in (spellings.DAY_FIRST_DATES, spellings.MONTH_FIRST_DATES))
        more, example = table.fetch(
            f"SELECT count(days) - count(months), min(cell) FILTER (days != months) FROM "
            f"(SELECT c{at}::VARCHAR AS cell, {days} AS days, {months} AS months FROM sample "
            rf"WHERE regexp_matches(c{at}::VARCHAR, '^ *\d\d?[-/]\d\d?[-/]'))"
        )[0]
        lead, doubtful = (
            lead + more,
            doubtful or (example and f"{example!r} in the column {table.names[at]!r}"),
        )
    if lead:
        return lead > 0
    if doubtful and settings.day_first is None:
        raise InputError(
            f"{table.name}: the date {doubtful} may begin with its day or its month; "
            "say which with --set input.day_first=true or --set input.day_first=false"
        )
    return settings.day_first
