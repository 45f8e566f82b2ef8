"""Going on from earlier work: what a resumed run must keep, and what a new run takes from a model."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ranvier.backends.engine import Learner, folded
from ranvier.errors import InputError
from ranvier.models.model import Model
from ranvier.preparation.suiting import plan_of_tensors
from ranvier.recipe import Recipe, text
from ranvier.recipe.lowering import layer_optimizer
from ranvier.recipe.schedules import highest
from ranvier.storage.checkpoint import Checkpoint, RunState

_LIMITS = ("target_loss", "max_samples", "max_minutes")


def check_resumable(checkpoint: Checkpoint, recipe: Recipe, run: RunState) -> None:
    """Refuse every difference between a checkpoint's run and the one asked for that would change a step."""
    before, now = text.to_data(checkpoint.recipe), text.to_data(recipe)
    before["epochs"] = max(before["epochs"], now["epochs"])
    for key in (*_LIMITS, "checkpoints", "cluster"):
        before[key] = now.get(key)
    if changes := list(_differences(before, now, "")):
        raise InputError(
            f"cannot resume with another recipe: {'; '.join(changes)}. Only more epochs and another "
            f"{', '.join(_LIMITS)}, checkpoints or cluster are allowed; "
            "for anything else, begin a new run with --init"
        )
    for name, code in run.own_code.items():
        if checkpoint.run.own_code.get(name, code) != code:
            raise InputError(
                f"cannot resume: {name.partition(' ')[0]}, or something that it uses, has been edited since "
                "the run began; undo that, or begin a new run with --init"
            )
    # With a share held out, other files and another share each change both fingerprints.
    validates_alike = bool(checkpoint.run.valid_fingerprint) == bool(run.valid_fingerprint)
    if validates_alike and checkpoint.run.data_fingerprint != run.data_fingerprint:
        raise InputError(
            "cannot resume: the training data is not the run's; give the same files in the same order, with "
            "any share held out as before, or begin a new run with --init"
        )
    if checkpoint.run.valid_fingerprint != run.valid_fingerprint:
        raise InputError(
            "cannot resume: the validation data is not the run's; give the same --valid as before"
        )


def _differences(before: Any, now: Any, key: str) -> Iterator[str]:
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        before, now = dict(enumerate(before)), dict(enumerate(now))
    if isinstance(before, dict) and isinstance(now, dict) and before.get("type") == now.get("type"):
        for part in before | now:
            yield from _differences(before.get(part), now.get(part), f"{key}.{part}".lstrip("."))
    elif before != now:
        yield f"{key} was {_brief(before)} and is now {_brief(now)}"


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return f"{len(value)} long"
    return "unset" if value is None else str(value.get("type", value) if isinstance(value, dict) else value)


def start_from(learner: Learner, recipe: Recipe, model: Model, checkpoint: Checkpoint | None) -> None:
    """Give a new run a model's weights, and the optimiser's moments if the model lies in a checkpoint."""
    before, now = text.to_data(model.recipe), text.to_data(recipe)
    if changes := list(_differences(before["input"], now["input"], "input")):
        raise InputError(f"the new run must read its inputs as the model does: {'; '.join(changes)}")
    weights = folded(learner.plan, model.weights)
    for parameter in learner.plan.model_parameters:
        table = weights.get(parameter.name)
        if (
            parameter.virtual_rows
            and table is not None
            and len(table) == parameter.rows - parameter.virtual_rows
        ):
            weights[parameter.name] = np.pad(table, [(0, parameter.virtual_rows), (0, 0)])
    if unused := weights.keys() - {parameter.name for parameter in learner.plan.model_parameters}:
        raise InputError(f"the recipe has no place for {', '.join(sorted(unused))}")
    learner.set_weights(weights)
    for name in (update.parameter.name for update in learner.plan.updates):
        optimizer = layer_optimizer(recipe, recipe.layer_names.index(name.rpartition(".")[0]))
        clip = highest(optimizer.clip_weights or 0) if name.endswith((".weights", ".bias")) else 0
        if clip and (largest := np.abs(weights[name]).max()) > np.float32(clip):
            raise InputError(f"{name} reaches {largest:.6g}, beyond clip_weights = {clip}; raise the clip")
    if checkpoint:
        plan = model._scheme.part_of(plan_of_tensors(checkpoint.recipe))
        learner.take_over_moments(plan, checkpoint.tensors)
