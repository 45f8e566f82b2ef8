"""What every table of a recipe shares: a frozen base, the limits on numbers, and help with misspelt words."""

import difflib
import re
from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec import Meta

MAX_FEATURES = 2**30
MAX_UNITS = 2**20
MAX_BATCH_SIZE = 2**22
MAX_LAYERS = 1000
_MOST_CHOICES = 40

Count = Annotated[int, Meta(ge=1, le=2**62)]
Units = Annotated[int, Meta(ge=1, le=MAX_UNITS)]
FeatureCount = Annotated[int, Meta(ge=1, le=MAX_FEATURES)]
# The upper limits keep a value finite in float32.
Positive = Annotated[float, Meta(ge=1e-30, le=1e30)]
NonNegative = Annotated[float, Meta(ge=0, le=1e30)]
Share = Annotated[float, Meta(ge=0, le=1)]
ShareBelowOne = Annotated[float, Meta(ge=0, lt=1)]
Name = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_-]*\Z", max_length=100)]


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table of a recipe."""


def suggest_word(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: those that it misspells or begins, or else the choices."""
    choices = list(known)
    longer = sorted((each for each in choices if len(word) > 2 and each.startswith(word)), key=len)
    meant = find_misspelt(word, choices) or longer
    return ask_if_meant(meant) if 0 < len(meant) <= 3 else list_choices(word, choices)


def find_misspelt(word: str, known: Iterable[str]) -> list[str]:
    """The known words that differ in case and punctuation alone, or else by one typing mistake.

    A word that is merely similar, such as `min_samples` beside `max_samples`, often means something else.
    """
    letters = {each: re.sub(r"[\W_]", "", each.casefold()) for each in (word, *known)}
    others = [each for each in letters if each != word]
    same = [each for each in others if letters[each] == letters[word]]
    return same or [each for each in others if _is_slip(letters[word], letters[each])]


def _is_slip(typed: str, meant: str) -> bool:
    """One letter is added, dropped, changed or swapped. Another first letter or digit makes another word."""
    start = _count_shared(typed, meant)
    end = _count_shared(typed[start:][::-1], meant[start:][::-1])
    wrong, right = typed[start : len(typed) - end], meant[start : len(meant) - end]
    is_one_edit = max(len(wrong), len(right)) == 1 or (len(wrong) == 2 and wrong == right[::-1])
    return start > 0 and len(meant) > 2 and is_one_edit and not wrong.isdigit()


def _count_shared(left: str, right: str) -> int:
    """The length of their common start."""
    pairs = enumerate(zip(left, right, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(left), len(right)))


def join_with_or(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last


def ask_if_meant(words: Iterable[str]) -> str:
    return f"did you mean {join_with_or(map(repr, words))}?"


def list_choices(word: str, known: Iterable[str]) -> str:
    if not (choices := sorted(known)):
        return "there are none to choose from"
    if len(choices) <= _MOST_CHOICES:
        return f"the choices are {', '.join(choices)}"
    nearest = difflib.get_close_matches(word, choices, _MOST_CHOICES // 4, cutoff=0)
    return f"the choices are {', '.join(nearest)} and {len(choices) - len(nearest):,} more"
