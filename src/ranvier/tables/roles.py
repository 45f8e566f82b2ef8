"""Guesses what each column holds, from a sample of its cells."""

import re
from collections import Counter
from dataclasses import dataclass

from ranvier.recipe import TableInput
from ranvier.recipe.inputs import Role
from ranvier.tables import parsing
from ranvier.tables.spellings import looks_like_a_date, looks_like_a_number
from ranvier.tables.table import Table

_NAMED_LIKE_AN_ID = re.compile(r"(.*[ _.-])?(id|Id|ID)|.*[a-z]I[dD]|[iI]ndex|Unnamed: 0|rownames")
_NEARLY_ALL = 0.9
# So many different numbers are a quantity, even if a word or two stands in most cells.
_MANY_NUMBERS, _FEW_WORDS = 10, 2
_LEAST_ID_ROWS = 20
_LEAST_WORDS_OF_TEXT = 2.5
_LEAST_DIFFERENT_TEXTS = 0.3


@dataclass(frozen=True)
class Survey:
    """Shares are of the cells that are not missing, in the sample."""

    missing: float
    present: int
    distinct: int
    numbers: float = 1
    distinct_numbers: int = 0
    dates: float = 0
    words: float = 1  # in a cell, on average
    counts_rows: bool = False

    @property
    def is_dates(self) -> bool:
        return self.dates >= _NEARLY_ALL

    @property
    def is_numeric(self) -> bool:
        """Stray words do not prevent it. They are reported when the column is read."""
        strays = round(self.present * (1 - self.numbers))
        is_quantity = (
            self.distinct_numbers > _MANY_NUMBERS >= _FEW_WORDS >= self.distinct - self.distinct_numbers
        )
        return self.numbers >= _NEARLY_ALL or is_quantity or (strays == 1 and self.distinct_numbers > 1)

    @property
    def is_mostly_numeric(self) -> bool:
        """Such a column may be a spoilt quantity, or codes such as ticket numbers."""
        return self.is_numeric or (self.numbers > 0.5 and self.distinct_numbers > _MANY_NUMBERS)


def surveys(table: Table, settings: TableInput) -> list[Survey]:
    """Columns of plain numbers take one query together, and the others one each."""
    facts = []
    for at in range(len(table.names)):
        number = f"nullif({parsing.plain_number(table, at)}, 'nan')"
        facts.append(
            f"[count(c{at}), count({number}), count(DISTINCT {number}), "
            f"count(*) FILTER ({number} - number NOT IN (0, 1))]"
        )
    found = []
    for start in range(0, len(facts), 50):  # each `DISTINCT` has a table of its own
        rows, *counts = table.fetch(f"SELECT count(*), {', '.join(facts[start : start + 50])} FROM sample")[0]
        for at, (filled, numbers, distinct, not_row_numbers) in enumerate(counts, start):
            if table.is_text[at] and filled > numbers:
                found.append(_surveyed(table, settings, at))
            else:
                counts_rows = not not_row_numbers and numbers == rows
                found.append(
                    Survey(1 - numbers / rows, numbers, distinct, 1, distinct, counts_rows=counts_rows)
                )
    return found


def _surveyed(table: Table, settings: TableInput, position: int) -> Survey:
    cells = Counter(
        dict(table.fetch(f"SELECT {parsing.category(position, settings)}, count(*) FROM sample GROUP BY 1"))
    )
    rows = cells.total()
    del cells[""]
    if not (present := cells.total()):
        return Survey(1, 0, 0)
    numbers = [count for cell, count in cells.items() if looks_like_a_number(cell)]
    dates = sum(count for cell, count in cells.items() if looks_like_a_date(cell))
    words = sum(count * len(cell.split()) for cell, count in cells.items())
    shares = sum(numbers) / present, len(numbers), dates / present, words / present
    return Survey(1 - present / rows, present, len(cells), *shares)


def distinct_values(table: Table, position: int, survey: Survey) -> tuple[int, int]:
    """How many different values the whole column has, and in how many cells."""
    if not table.is_sampled:
        return survey.distinct, survey.present
    query = f"SELECT count(DISTINCT hash(c{position})), count(c{position}) FROM cells"
    distinct, present = table.fetch(query)[0]
    return distinct, present


def guessed_role(table: Table, settings: TableInput, position: int, survey: Survey) -> Role:
    name = table.names[position]
    if table.is_lines:
        return "text" if position else "category"
    if survey.distinct + bool(survey.missing) < 2:
        return "ignore"
    if survey.is_dates:
        return "date"
    is_named_id = bool(_NAMED_LIKE_AN_ID.fullmatch(name))
    if survey.is_numeric and not is_named_id:
        # pandas and R write their row numbers under an empty name.
        return "id" if survey.counts_rows and name == "column1" else "number"
    is_varied = survey.distinct > min(_LEAST_DIFFERENT_TEXTS * survey.present, settings.max_categories)
    if survey.words >= _LEAST_WORDS_OF_TEXT and is_varied:
        return "text"
    if survey.distinct >= _NEARLY_ALL * survey.present and (is_named_id or survey.present >= _LEAST_ID_ROWS):
        distinct, present = distinct_values(table, position, survey)
        if distinct >= _NEARLY_ALL * present:
            return "id"
    return "category"
