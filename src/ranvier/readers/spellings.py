"""How people write names, numbers, dates and missing values. Each function reads one cell."""

import re
import unicodedata
import zoneinfo
from datetime import UTC, date, datetime, timedelta
from typing import Literal, NamedTuple

from ranvier.data.preprocessor import MISSING

Mark = Literal[".", ","]
# Dates are in UTC, and have no zone.
Cell = str | int | float | datetime | None

EPOCH = datetime(1970, 1, 1)
TRUTHS = {"true": 1, "false": 0}
CURRENCIES = "$€£¥₹"
SPACES = " \u00a0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_WHOLE_AS_FLOAT = re.compile(r"(-?[0-9]+)\.0+")

# What groups digits without being a decimal mark.
_GAPS = " '\u2019\u00a0\u202f"
_ORNAMENTS = re.compile(f"[{CURRENCIES}%{_GAPS}]")
_SEVERAL_NUMBERS = re.compile(rf"\d[{_GAPS}]+(\d\d?|\d{{4,}})(\D|$)")  # as in 5' 11: a group has three digits
_ACCOUNTING_MINUS = re.compile(r"\((.+)\)|(.+)-")  # (12.50) and 12.50-
_GROUP_MARKS = {".": ",", ",": "."}
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?((\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?|[-+]?inf(inity)?",
        re.IGNORECASE | re.ASCII,
    )
    for mark, group in _GROUP_MARKS.items()
}
_LONGEST_VALUE = 400  # a float64 that is written out in full

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: at for at, name in enumerate(_MONTH_NAMES.split(), 1) for size in (3, 4, 9)}
_YEAR = r"(?P<year>\d{4}|\d\d)"
_TIME = (
    r"(,?[ T](?P<hour>\d\d?)(:(?P<minute>\d\d)(:(?P<second>\d\d)([.,](?P<fraction>\d+))?)?)?"
    r"( ?(?P<half>[ap])m\b)?( ?(?P<zone>(utc|gmt)?[-+]\d\d?(:?\d\d)?|[a-z][\w/+-]*))?)?"
)
_DATES = [
    re.compile(day + _TIME, re.IGNORECASE | re.ASCII)
    for day in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
        rf"(?P<day>\d\d?)(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark){_YEAR}",
        rf"(?P<day>\d\d?)[- ](?P<month>[a-z]{{3,9}})[- ]{_YEAR}",
        rf"(?P<month>[a-z]{{3,9}}) (?P<day>\d\d?),? {_YEAR}",
    )
]
_OFFSET = re.compile(r"(?:utc|gmt)?([-+])(\d\d?):?(\d\d)?", re.IGNORECASE)
# Hours east of Greenwich. CST, IST and BST are left out, since each is the name of several zones.
_ZONES = {"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3}
_ZONES |= {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "HST": -10}
_ZONES |= {"SGT": 8, "HKT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13}


def fold_name(name: str) -> str:
    """Names that differ only in case, in how accents are stored or in outer spaces are one name."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def spell_cell(cell: Cell) -> str:
    """A data frame turns whole numbers into floats when one is missing, so those lose their `.0`."""
    if isinstance(cell, str):
        return cell
    if cell is None or cell != cell:
        return ""
    return str(cell).removesuffix(".0").removesuffix(" 00:00:00")


def make_key(cell: Cell, fold_case: bool = True) -> str:
    """What cells have in common if they are the same word. Saved models depend on every detail."""
    text = unicodedata.normalize("NFC", spell_cell(cell)).strip(SPACES)
    if ".0" in text and (whole := _WHOLE_AS_FLOAT.fullmatch(text)):
        return whole[1]
    # Letter by letter: `lower` alone would write these two according to their neighbours, or as two letters.
    return text.replace("İ", "i").replace("Σ", "σ").lower() if fold_case else text


def parse_number(text: str, decimal: Mark) -> float | None:
    if len(text) > _LONGEST_VALUE or _SEVERAL_NUMBERS.search(text):
        return None
    bare = _ORNAMENTS.sub("", text.strip()).replace("\u2212", "-")
    if negative := _ACCOUNTING_MINUS.fullmatch(bare):
        bare = f"-{negative[1] or negative[2]}"
    if not _NUMBERS[decimal].fullmatch(bare):
        return None
    number = float(bare.replace(_GROUP_MARKS[decimal], "").replace(",", "."))
    return number / 100 if "%" in text else number


def is_number(text: str) -> bool:
    return parse_number(text, ".") is not None or parse_number(text, ",") is not None


def is_value(text: str) -> bool:
    return is_number(text) or parse_date(text) is not None


def is_missing(text: str) -> bool:
    return make_key(text) in MISSING


class WrittenDate(NamedTuple):
    """A date's parts. It has a `mark` if it begins with two numbers, whose order is then open."""

    year: int
    has_century: bool
    month: int
    day: int
    mark: str | None
    time: timedelta
    zone: str | None

    def swap(self) -> "WrittenDate":
        return self._replace(month=self.day, day=self.month)

    def resolve(self, first_year: int) -> datetime | None:
        """The local time, or None if there is no such day. Two digits count up from `first_year`."""
        year = self.year if self.has_century else first_year + (self.year - first_year) % 100
        try:
            return datetime(year, self.month, self.day) + self.time
        except (ValueError, OverflowError):
            return None


def parse_date(text: str) -> WrittenDate | None:
    text = text.strip()
    if not (match := next(filter(None, (form.fullmatch(text) for form in _DATES)), None)):
        return None
    parts = match.groupdict()
    month = int(parts["month"]) if parts["month"].isdigit() else _MONTHS.get(parts["month"].lower())
    hour, minute, second = (int(parts[name] or 0) for name in ("hour", "minute", "second"))
    if month is None or hour > (12 if parts["half"] else 24) or minute > 59 or second > 60:
        return None
    if parts["half"]:
        hour = hour % 12 + 12 * (parts["half"].lower() == "p")
    time = timedelta(0, 3600 * hour + 60 * minute + second, int((parts["fraction"] or "")[:6].ljust(6, "0")))
    year = parts["year"]
    return WrittenDate(
        int(year), len(year) == 4, month, int(parts["day"]), parts.get("mark"), time, parts["zone"]
    )


def is_date(text: str) -> bool:
    """Whether the text is a date. A version number such as 1.2.10 is not."""
    written = parse_date(text)
    if written and written.mark == "." and not written.has_century:
        return bool(re.match(r" *[0-3]\d\.[01]\d\.", text))
    return written is not None


def find_offset(zone: str, local: datetime) -> timedelta | None:
    """How far a local time is ahead of UTC, or None if the zone is unknown."""
    if offset := _OFFSET.fullmatch(zone):
        return int(f"{offset[1]}1") * timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
    if zone.upper() in _ZONES:
        return timedelta(hours=_ZONES[zone.upper()])
    try:
        return zoneinfo.ZoneInfo(zone).utcoffset(local) if "/" in zone else None
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        return None


def to_utc(moment: date) -> datetime:
    if not isinstance(moment, datetime):
        return datetime(moment.year, moment.month, moment.day)
    moment = moment.astimezone(UTC) if moment.tzinfo else moment
    return datetime.combine(moment.date(), moment.time())
