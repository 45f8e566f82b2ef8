"""`--set` for the commands that read a table without training on it."""

from pathlib import Path

from ranvier.models.model import Model, load
from ranvier.models.table_changes import change_reading, change_table_input
from ranvier.recipe import TableInput, text


def parse_reading(settings: TableInput, assignments: list[str] | None) -> TableInput:
    return change_table_input(settings, dict(map(text.parse_assignment, assignments or [])))


def load_with_changes(path: Path, assignments: list[str] | None, threads: int | None, device: str) -> Model:
    model = load(path, threads=threads, device=device, split=True)
    return model._with_recipe(
        change_reading(model.recipe, dict(map(text.parse_assignment, assignments or [])))
    )
