"""How people write numbers, dates and missing values, as patterns that Python and DuckDB both take."""

import re

# In lower case. For a class, only the first few mean that it is missing: "none" and "-" may be answers.
NO_CLASS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?")
MISSING = (*NO_CLASS, "nat", "none", "-", "\\n")
TOTALS = ("total", "totals", "total:", "grand total", "sum", "summe", "gesamt")

# Currency signs, per cent, and what groups digits without being a decimal mark.
_GAPS = " '\u2019\u00a0\u202f"
ORNAMENTS = f"[$€£¥₹%{_GAPS}]"
SEVERAL_NUMBERS = rf"\d[{_GAPS}]+(\d\d?|\d{{4,}})(\D|$)"  # as in 5' 11, for a group has three digits
MINUS = "\u2212"
ACCOUNTING_MINUS = r"^(?:\((.+)\)|(.+)-)$"  # (12.50) and 12.50-


def number_with(decimal: str) -> str:
    group = "," if decimal == "." else "."
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)"
    return rf"[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?"


YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?"
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def _formats(*days: str) -> list[str]:
    # Two digits come first, or the year 24 would be taken as it stands.
    return [day.replace("%Y", year) + time for time in _TIMES for day in days for year in ("%y", "%Y")]


PLAIN_DATES = _formats("%d.%m.%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%d %B %Y", "%B %d, %Y")
PLAIN_DATES += [f"%Y{mark}%m{mark}%d{time}" for mark in "-/." for time in _TIMES if "%p" in time]
DAY_FIRST_DATES = _formats("%d/%m/%Y", "%d-%m-%Y")
MONTH_FIRST_DATES = _formats("%m/%d/%Y", "%m-%d-%Y")

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAYS = (
    YEAR_FIRST,
    r"\d\d?[-/]\d\d?[-/](\d\d){1,2}",
    r"\d\d?\.\d\d?\.\d{4}",
    r"[0-3]\d\.[01]\d\.\d\d",
    rf"\d\d?[- ]{_MONTH}[- ](\d\d){{1,2}}",
    rf"{_MONTH} \d\d?, \d{{4}}",
)
_DATE = re.compile(rf"({'|'.join(_DAYS)})([ T]\d\d?:\d\d.{{0,20}})?", re.IGNORECASE)
_NUMBER = re.compile(f"{number_with('.')}|{number_with(',')}|[-+]?inf(inity)?", re.IGNORECASE | re.ASCII)
_ORNAMENTS, _ACCOUNTING_MINUS = re.compile(ORNAMENTS), re.compile(ACCOUNTING_MINUS)


def looks_like_a_number(cell: str) -> bool:
    bare = _ORNAMENTS.sub("", cell).replace(MINUS, "-")
    return bool(_NUMBER.fullmatch(_ACCOUNTING_MINUS.sub(r"-\1\2", bare))) and not re.search(
        SEVERAL_NUMBERS, cell
    )


def looks_like_a_date(cell: str) -> bool:
    return bool(_DATE.fullmatch(cell))
