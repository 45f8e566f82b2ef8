"""docs/recipes.md lists exactly the types and keys that the code has."""

import re
from operator import attrgetter
from pathlib import Path

import pytest
from msgspec import inspect

import ranvier
from ranvier.recipe import builtin, inputs, layers, losses, optimizers, schedules, text

MANUAL = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")
SECTIONS = {section.partition("\n")[0]: section for section in MANUAL.split("\n## ")}
TABLES = {
    "The top level": ranvier.Recipe,
    "Inputs": inputs.Input,
    "Layers": layers.Layer,
    "Losses": losses.Loss,
    "Optimisers": optimizers.Optimizer,
    "Schedules": schedules.Schedule,
}


def first_column(section: str) -> set[str]:
    cells = re.findall(r"^\| (`.*?) \|", SECTIONS[section], re.MULTILINE)
    return set(re.findall(r"`(.*?)`", " ".join(cells)))


@pytest.mark.parametrize("section", TABLES)
def test_types_and_keys(section):
    kind = inspect.type_info(TABLES[section])
    tables = getattr(kind, "types", (kind, inspect.type_info(ranvier.Checkpoints)))
    keys = {field.name for table in tables for field in table.fields}
    assert first_column(section) == keys | {table.tag for table in tables if table.tag}
    for table in tables:
        name = "chess." * (table.cls.__name__ in ranvier.chess.__all__) + table.cls.__name__
        assert attrgetter(name)(ranvier) is table.cls
        assert not table.tag or f"| `{table.tag}` | `{name}` |" in SECTIONS[section]


def test_built_in_names():
    assert first_column("Built-in recipes") == set(builtin.names())


def test_the_example_is_a_recipe():
    text.from_toml(re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1])
