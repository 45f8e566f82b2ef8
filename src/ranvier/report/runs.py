"""What a run's folder tells, whether the run has finished or not."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, groupby, takewhile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ranvier.data.stored import error_context
from ranvier.errors import InputError
from ranvier.models.epoch import Epoch
from ranvier.models.history import clock_at, objective_of
from ranvier.models.run_folder import MODEL_FILE
from ranvier.recipe import Recipe, text
from ranvier.recipe.schedules import hyperparameter

MOST_RUNS = 100
_RATE_POINTS = 2000


@dataclass(frozen=True)
class Run:
    name: str
    recipe: Recipe
    history: list[Epoch]
    model_path: Path | None  # None until the first checkpoint

    def column(self, key: str) -> np.ndarray:
        """One key of every epoch, with NaN where it is missing."""
        return np.array([getattr(epoch, key) for epoch in self.history], np.float64)

    @property
    def best(self) -> Epoch | None:
        """The best of the epochs that were validated with the same objective as the last one."""
        last_change = max(
            (epoch.epoch for epoch in self.history[:-1] if epoch.baseline is not None), default=0
        )
        validated = [
            each for each in self.history if each.valid_loss is not None and each.epoch > last_change
        ]
        return min(validated, key=lambda epoch: epoch.valid_loss or 0, default=None)

    def rates(self) -> tuple[np.ndarray, np.ndarray]:
        """Fractional epochs, and the rate at each. A callback's change is drawn from its epoch's start."""
        steps_done = np.append(0, np.ceil(self.column("samples") / self.recipe.step_size).cumsum())
        steps = np.unique(np.linspace(1, steps_done[-1], _RATE_POINTS).round())
        epochs = np.interp(steps - 1, steps_done, np.arange(len(steps_done)))
        clock, rates = clock_at(self.recipe, self.history, steps, epochs), np.empty(len(steps))
        for changes, alike in groupby(np.unique(epochs.astype(int)), lambda at: self.history[at].changes):
            rate = hyperparameter(text.apply_changes(self.recipe, changes).optimizer.learning_rate)
            rates = np.where(epochs >= next(alike), rate(clock), rates)
        return epochs, rates


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Read the runs. Each is named by the part of its path that distinguishes it from the others."""
    paths = {folder.resolve(): folder for folder in folders}
    if len(paths) > MOST_RUNS:
        raise InputError(f"{len(paths)} runs are too many for one page; give at most {MOST_RUNS}")
    levels = zip(*(path.parent.parts for path in paths), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return [_read(folder, "/".join(path.parts[shared:])) for path, folder in paths.items()]


def _read(folder: Path, name: str) -> Run:
    history, model = folder / "history.jsonl", folder / MODEL_FILE
    if not history.is_file():
        cause = "it has no history.jsonl" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a run's folder, for {cause}; give the --out of `ranvier train`")
    return Run(name, text.read(folder / "recipe.toml"), _history(history), model if model.exists() else None)


def _history(path: Path) -> list[Epoch]:
    with error_context(str(path)):
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    epochs = []
    for number, line in enumerate(lines, 1):
        try:
            epochs += [msgspec.json.decode(line, type=Epoch)] if line.strip() else []
        except msgspec.DecodeError as error:
            if number < len(lines):  # the last may be one that the run is still writing
                raise InputError(f"{path}, line {number}: not an epoch's record ({error})") from None
    return epochs


def group_by_objective(runs: Sequence[Run]) -> dict[str, list[int]]:
    """The places of the runs whose losses can be compared, under a title. A lone group's is empty."""
    objectives = [text.plain(objective_of(run.recipe)) for run in runs]
    distinct = [each for at, each in enumerate(objectives) if each not in objectives[:at]]
    groups = {}
    for number, objective in enumerate(distinct, 1):
        peers = [each for each in distinct if each["type"] == objective["type"]]
        own = [
            f"{key} = {value}"
            for key, value in objective.items()
            if any(each.get(key) != value for each in peers)
        ]
        title = f"{number}: {', '.join([objective['type'], *own])}" if len(distinct) > 1 else ""
        groups[title] = [at for at, each in enumerate(objectives) if each == objective]
    return groups


def differences(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """The dotted keys on which the recipes disagree, with every run's value or None.

    What only follows from another difference is left out: the keys that one type of table has and another
    lacks, and the entries of lists that do not line up, such as the layers of different networks.
    """
    flat = [text.by_dotted_key(run.recipe) for run in runs]
    outlines = [_outline_lists(run.recipe) for run in runs]
    found = {}
    for key in sorted(set().union(*flat)):
        row, (head, *_), table = [each.get(key) for each in flat], key.split("."), key.rpartition(".")[0]
        lists = [each.get(head) for each in outlines]
        if any(each != lists[0] for each in lists):
            found[head] = [_summarize_list(run.recipe, head) for run in runs]
        kinds = [None if key.endswith(".type") else each.get(f"{table}.type") for each in flat]
        if any(
            row[a] != row[b]
            and lists[a] == lists[b]
            and (kinds[a] == kinds[b] or None not in (row[a], row[b]))
            for a, b in combinations(range(len(runs)), 2)
        ):
            found[key] = row
    return found


def _outline_lists(recipe: Recipe) -> dict[str, list[str]]:
    """What tells whether two lists line up, entry by entry."""
    layers = [str(layer.__struct_config__.tag) for layer in recipe.layers]
    return {"layers": layers, "export": [each.get("name") for each in text.plain(recipe.export or [])]}


def _summarize_list(recipe: Recipe, key: str) -> str | None:
    if key == "export":
        return f"{len(recipe.export)} entries" if recipe.export else None
    widths = [str(units) for layer in recipe.layers if (units := getattr(layer, "units", None))]
    return f"{len(recipe.layers)} layers, of {' → '.join(widths)} units"
