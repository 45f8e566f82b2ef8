"""Profiles a table's columns from a sample of their cells, and guesses what each is for."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ranvier.data.permutation import random_bits
from ranvier.data.preprocessor import MISSING
from ranvier.errors import InputError, spell_setting
from ranvier.preprocessing.columns.keys import find_case_clashes, list_missing
from ranvier.preprocessing.columns.numbers import WHOLE, ZERO_PADDED, classify, list_numbers, read_numbers
from ranvier.preprocessing.tokenizer import UNSPACED_LETTER
from ranvier.readers.columns import TIMESTAMP, Column, is_text, view_bytes
from ranvier.readers.spellings import CURRENCIES, SPACES, is_date, is_number, make_key
from ranvier.readers.table import Table
from ranvier.recipe import TableInput
from ranvier.recipe.inputs import Role

_NAMED_LIKE_AN_ID = re.compile(
    r"(.*[ _.-])?(id|Id|ID)|.*[a-z]I[dD]|[iI]ndex|Unnamed: 0|rownames|__index_level_\d+__"
)
_LIST = re.compile(r"\[.*\]", re.DOTALL)
_SIGN_OF_A_LIST = re.compile(r"""[,'"]|[\d.]\s+-?\d""")  # which a class such as [18-25] lacks
_LIST_OF_NUMBERS = re.compile(r"\[[-+\d.e\s,]+\]")
_NEARLY_ALL = 0.9
# So many different numbers are a quantity, even if a word or two stands in most cells.
_MANY_NUMBERS, _FEW_WORDS = 10, 2
_LEAST_ID_ROWS = 20
LEAST_WORDS_OF_TEXT = 2.5
_LEAST_DIFFERENT_TEXTS, _MOST_PHRASES = 0.3, 1000
_LEAST_WORDS_OF_A_SENTENCE, _MOST_STOCK_SENTENCES = 5, 100
_MOST_WORDS_PARSED = 2000
_MOST_COPIES = 10
_LONGEST_PHRASE, _MOST_PROSE_STUDIED = 48, 300


@dataclass(frozen=True)
class Profile:
    """Counts are of the sample, and shares are of its cells that are not missing."""

    missing: float
    present: float  # without the copies of whole rows
    distinct: int
    repeated: int = 0  # the values that occur again
    numbers: float = 1
    distinct_numbers: int = 0
    dates: float = 0
    words: float = 1  # in a cell, on average
    is_whole: bool = False
    is_zero_padded: bool = False
    are_zeros_padding: bool = False  # they are codes of digits, and leading zeros tell none apart
    currencies: str = ""
    list_example: str = ""  # a cell, if they are lists
    missing_words: tuple[str, ...] = ()  # the keys of the missing cells
    case_clashes: tuple[list[str], ...] = ()

    @property
    def is_dates(self) -> bool:
        return self.dates >= _NEARLY_ALL

    @property
    def is_numeric(self) -> bool:
        """Whether the column holds numbers. A few stray words are allowed, and reported when it is read."""
        strays = round(self.present * (1 - self.numbers))
        is_quantity = (
            self.distinct_numbers > _MANY_NUMBERS >= _FEW_WORDS >= self.distinct - self.distinct_numbers
        )
        is_numeric = self.numbers >= _NEARLY_ALL or is_quantity or (strays == 1 and self.distinct_numbers > 1)
        return is_numeric and not self.is_zero_padded

    @property
    def is_mostly_numeric(self) -> bool:
        """Whether most cells are numbers, as in a quantity with bad cells, or in ticket numbers."""
        has_many = self.numbers > 0.5 and self.distinct_numbers > _MANY_NUMBERS
        return self.is_numeric or (has_many and not self.is_zero_padded)


def profile_columns(table: Table, settings: TableInput) -> list[Profile]:
    missing, profiles = list_missing(settings), []
    hashes = np.zeros(len(table.sample.rows), np.uint64)
    for column in table.sample.columns:
        encoded = column.dictionary_encode(null_encoding="encode")
        codes = encoded.indices.to_numpy()
        profiles.append(_profile(encoded.dictionary, np.bincount(codes), missing))
        hashes = random_bits(hashes, codes.astype(np.uint64))
    # Copies of the rows must not turn ids and texts into categories. But a small table's repeats are natural.
    copies = len(hashes) / len(np.unique(hashes))
    if copies > _MOST_COPIES or len(profiles) < 3:
        return profiles
    return [replace(profile, present=profile.present / copies) for profile in profiles]


def _profile(values: Column, counts: np.ndarray, missing: Collection[str]) -> Profile:
    """Profile a column from its distinct values and their counts."""
    rows, keys, is_padded, is_even = counts.sum(), Counter[str](), False, True
    others = others_repeated = 0
    if is_text(values):
        distinct, repeated = len(values), int((counts > 1).sum())
        values, counts = _thin_prose(values, counts)
        others, others_repeated = distinct - len(values), repeated - int((counts > 1).sum())
        kinds, numbers = classify(values := pc.utf8_trim(values, SPACES))
        plain, padded = kinds >= WHOLE, kinds == ZERO_PADDED
        is_padded = bool(padded.any() and not (numbers[kinds > ZERO_PADDED] % 1).any())
        lengths = np.diff(view_bytes(values)[1])[padded | (kinds == WHOLE)]
        is_even = not padded.any() or bool(np.ptp(lengths) == 0)
        for cell, count in zip(values.filter(~plain).to_pylist(), counts[~plain].tolist(), strict=True):
            keys[make_key(cell, fold_case=False)] += count
        values, counts = values.filter(plain), counts[plain]
    is_dates = values.type == TIMESTAMP
    numbers = read_numbers(values.view(pa.int64()) if is_dates else values, ".")
    is_absent = np.isnan(numbers) | np.isin(numbers, list_numbers(missing))
    numbers, counts = numbers[~is_absent], counts[~is_absent]
    # Long ids differ beyond a float's digits, but 1 and 1.0 are one value.
    distinct = (
        len(numbers) if is_padded or np.abs(numbers).max(initial=0) > 2**53 else len(np.unique(numbers))
    )
    words, absent = Counter[str](), {""} if is_absent.any() else set()
    for key, count in keys.items():
        if (folded := key.lower()) in MISSING or folded in missing:
            absent.add("" if folded in missing else folded)
        else:
            words[folded] += count
    if not (present := counts.sum() + words.total()):
        return Profile(1, 0, 0, numbers=float(len(absent) < 2), missing_words=tuple(sorted(absent)))
    # The commonest words count for themselves, and some of the others stand for the rest.
    ordered = words.most_common()
    step = len(ordered) // _MOST_WORDS_PARSED + 1
    parsed = [(key, count, 1) for key, count in ordered[:_MOST_WORDS_PARSED]]
    parsed += [(key, count, step) for key, count in ordered[_MOST_WORDS_PARSED::step]]
    scale = words.total() / max(sum(count * weight for _, count, weight in parsed), 1) / int(present)

    def share(passing: list[tuple[str, int, int]]) -> float:
        return scale * sum(count * weight for _, count, weight in passing)

    numeric, lists = (
        [each for each in parsed if is_number(each[0])],
        [each for each in parsed if _LIST.fullmatch(each[0])],
    )
    examples = (key for key, _, _ in lists if _SIGN_OF_A_LIST.search(key))
    plain_share = float(counts.sum() / present)
    return Profile(
        missing=float(1 - present / rows),
        present=float(present),
        distinct=distinct + len(words) + others,
        repeated=int((counts > 1).sum()) + sum(count > 1 for count in words.values()) + others_repeated,
        numbers=0 if is_dates else plain_share + share(numeric),
        distinct_numbers=0 if is_dates else distinct + sum(weight for _, _, weight in numeric),
        dates=1 if is_dates else share([each for each in parsed if is_date(each[0])]),
        words=plain_share
        + share([(key, count * _count_words(key), weight) for key, count, weight in parsed]),
        is_whole=not words and bool((numbers == np.rint(numbers)).all()),
        is_zero_padded=is_padded and not numeric,
        are_zeros_padding=is_even and not words,
        currencies="".join(sign for sign in CURRENCIES if any(sign in key for key, _, _ in numeric)),
        list_example=max(examples, key=len, default="") if share(lists) >= _NEARLY_ALL else "",
        missing_words=tuple(sorted(absent)),
        case_clashes=tuple(find_case_clashes(keys))
        if len(words) + len(absent) < len(keys) + is_absent.any()
        else (),
    )


def _thin_prose(values: Column, counts: np.ndarray) -> tuple[Column, np.ndarray]:
    """Keep only a few of the long values. They cannot be numbers or dates, and are slow to profile."""
    is_long = np.diff(view_bytes(values)[1]) > _LONGEST_PHRASE
    long, counts = np.flatnonzero(is_long), counts.copy()
    if len(long) <= _MOST_PROSE_STUDIED:
        return values, counts
    firsts = np.arange(0, len(long), len(long) // _MOST_PROSE_STUDIED + 1)
    counts[long[firsts]], is_long[long[firsts]] = np.add.reduceat(counts[long], firsts), False
    return values.filter(~is_long), counts[~is_long]


def _count_words(text: str) -> int:
    """Where there are no spaces, a word has about two letters."""
    return max(len(text.split()), 0 if text.isascii() else len(UNSPACED_LETTER.findall(text)) // 2)


def may_be_short_text(name: str, profile: Profile) -> bool:
    """Varied words, such as names or queries, which would make a poor category."""
    least = 0 if profile.words >= LEAST_WORDS_OF_TEXT else _LEAST_DIFFERENT_TEXTS * profile.present
    is_varied = profile.distinct > max(least, _LEAST_ID_ROWS)
    return is_varied and profile.numbers < 0.5 and not _NAMED_LIKE_AN_ID.fullmatch(name)


def guess_role(table: Table, settings: TableInput, position: int, profile: Profile) -> Role:
    name = table.names[position]
    if table.is_lines:
        return "text" if position else "category"
    if position in table.declared:
        return table.declared[position]
    if profile.distinct + len(profile.missing_words) < 2 and not profile.case_clashes:
        return "ignore"
    if profile.is_dates:
        return "date"
    is_named_id = bool(_NAMED_LIKE_AN_ID.fullmatch(name))
    # Two rows with the same value are both in a small sample far more rarely than either is.
    sampled = len(table.sample.rows) / table.rows
    is_unique = profile.distinct >= _NEARLY_ALL * profile.present > 0 and (
        sampled == 1 or profile.repeated / sampled <= (1 - _NEARLY_ALL) * profile.present
    )
    if profile.is_numeric and not is_named_id:
        # pandas and R write their row numbers under an empty name.
        is_index = name == "column1" and table.parts[0].has_header and is_unique and profile.is_whole
        return "id" if is_index else "number"
    is_varied = profile.distinct > min(_LEAST_DIFFERENT_TEXTS * profile.present, _MOST_PHRASES)
    is_varied |= profile.distinct > settings.max_categories
    is_varied |= profile.words >= _LEAST_WORDS_OF_A_SENTENCE and profile.distinct > _MOST_STOCK_SENTENCES
    if profile.words >= LEAST_WORDS_OF_TEXT and is_varied:
        return "text"
    return "id" if is_unique and (is_named_id or profile.present >= _LEAST_ID_ROWS) else "category"


def check_guess(table: Table, position: int, profile: Profile, role: Role) -> None:
    """Refuses a column that would be misread in the role that was guessed for it."""
    name = table.names[position]
    if role == "number" and len(profile.currencies) > 1:
        raise InputError(
            f"{table.name}: the column {name!r} has amounts in {' and '.join(profile.currencies)}. Convert "
            f"them, or read just their numbers with {spell_role(name, 'number')}"
        )
    if role in ("text", "id") and _LIST_OF_NUMBERS.fullmatch(profile.list_example):
        raise InputError(
            f"{table.name}: the column {name!r} holds lists of numbers. Give each number a column of its "
            f"own, or read them as words with {spell_role(name, 'text')}"
        )


def spell_role(name: str, role: Role) -> str:
    if re.fullmatch(r"[\w-]+", name):
        return spell_setting(f"input.roles.{name}", role)
    return spell_setting("input.roles", {name: role})
