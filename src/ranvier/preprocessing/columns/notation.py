"""Decides an ambiguous notation in a table, such as its decimal mark."""

from collections import Counter
from typing import TypeVar

from ranvier.errors import InputError, spell_setting
from ranvier.readers.table import Table

Choice = TypeVar("Choice")

_LEAST_VOTES_AGAINST_TRAINING = 3


def settle(
    table: Table,
    key: str,
    choices: tuple[Choice, Choice],
    votes: Counter[Choice],
    trained: Choice | None,
    question: str,
    ambiguous: str | None,
) -> Choice | None:
    """Decide a setting that the user has not given. `votes` counts the cells that fit only one choice.

    The votes decide, or else the training data does. `ambiguous` names a cell that fits both, if one needs
    a decision. A cell that does not fit the decision is refused when it is read.
    """
    shown = max(choices, key=lambda choice: (votes[choice], choice == trained))
    if votes[shown] >= (1 if trained in (None, shown) or not ambiguous else _LEAST_VOTES_AGAINST_TRAINING):
        return shown
    if ambiguous and (trained is None or votes[shown]):
        remedies = " or ".join(spell_setting(f"input.{key}", choice) for choice in choices)
        raise InputError(f"{table.name}: {question.format(ambiguous)} {remedies}")
    return trained
