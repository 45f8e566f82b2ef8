"""Continuing from earlier work: what a resumed run must keep, and what a new run takes from a model."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ranvier.backends.engine import Learner, clip_to_types, transform_weights, weights_of
from ranvier.backends.executor import Tensors
from ranvier.cluster.strategy import Strategy
from ranvier.errors import InputError, spell_option, warn
from ranvier.export.architecture import add_factorisers
from ranvier.models import tensor_file
from ranvier.models.checkpoint import Checkpoint, RunState
from ranvier.models.history import objective_of
from ranvier.models.model import Model
from ranvier.models.run_folder import RunFiles
from ranvier.plan.operations import Plan
from ranvier.preprocessing.shapes import make_tensor_plan
from ranvier.recipe import Recipe, text
from ranvier.recipe.lowering import layer_optimizer
from ranvier.recipe.members import strip_member
from ranvier.recipe.schedules import highest

_LIMITS = ("target_loss", "max_samples", "max_minutes")
# bullet's AdamW has no bias correction, and counts no steps. After this many, ours changes nothing either.
_SETTLED_STEPS = 10**6

log = logging.getLogger("ranvier")


def check_resumable(checkpoint: Checkpoint, recipe: Recipe, run: RunState) -> None:
    """Refuse every difference between a checkpoint's run and the one asked for that would change a step."""
    before, now = text.to_data(checkpoint.recipe), text.to_data(recipe)
    begin_anew = f"start a new run with {spell_option('init')}"
    before["epochs"] = max(before["epochs"], now["epochs"])
    for key in (*_LIMITS, "precision", "positive", "threshold", "model_bits", "checkpoints", "cluster"):
        before[key] = now.get(key)
    if changes := list(_differences(before, now, "")):
        raise InputError(
            f"cannot resume with a different recipe: {'; '.join(changes)}. You can only raise epochs, and "
            f"change {', '.join(_LIMITS)}, precision, positive, threshold, model_bits, checkpoints or "
            f"cluster; for anything else, {begin_anew}"
        )
    for name, code in run.own_code.items():
        if checkpoint.run.own_code.get(name, code) != code:
            raise InputError(
                f"cannot resume: {name.partition(' ')[0]}, or something that it uses, has been edited since "
                f"the run began; undo that, or {begin_anew}"
            )
    # With a share held out, other files and another share each change both fingerprints.
    validates_alike = bool(checkpoint.run.valid_fingerprint) == bool(run.valid_fingerprint)
    if validates_alike and checkpoint.run.data_fingerprint != run.data_fingerprint:
        raise InputError(
            "cannot resume: the training data differs from the data that the run started with; give the same "
            f"files in the same order, with the same validation fraction, or {begin_anew}"
        )
    if checkpoint.run.valid_fingerprint != run.valid_fingerprint:
        raise InputError(
            "cannot resume: the validation data differs from the data that the run started with; give the "
            f"same {spell_option('valid')} as before"
        )


def changes_objective(checkpoint: Checkpoint, recipe: Recipe) -> bool:
    """More epochs can move a schedule's last value. Format 1 validated each epoch by its own loss."""
    if checkpoint.format_version > 1:
        return objective_of(checkpoint.recipe) != objective_of(recipe)
    return objective_of(recipe) != recipe.loss or any(
        key.startswith("loss.") for key in checkpoint.run.changes
    )


def _differences(before: Any, now: Any, key: str) -> Iterator[str]:
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        before, now = dict(enumerate(before)), dict(enumerate(now))
    if isinstance(before, dict) and isinstance(now, dict) and before.get("type") == now.get("type"):
        for part in before | now:
            if part == "standardize":  # what the model has fitted stays, whatever this says
                continue
            yield from _differences(before.get(part), now.get(part), f"{key}.{part}".lstrip("."))
    elif before != now and (before, now) not in ((None, []), ([], None)):
        yield f"{key} was {_brief(before)} and is now {_brief(now)}"


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return f"{len(value)} items long"
    return "unset" if value is None else str(value.get("type", value) if isinstance(value, dict) else value)


def find_checkpoint_of(model: Model, folder: Path, strategy: Strategy) -> Checkpoint | None:
    """The checkpoint in a run's folder that has the model's weights, so that its moments belong to them."""
    ranks, plan = strategy.ranks, make_tensor_plan(model.recipe)

    def read(path: Path) -> Checkpoint | None:
        try:
            checkpoint = Checkpoint.from_content(path, *tensor_file.read(path, lazily=ranks.size > 1))
        except tensor_file.DamagedFileError as error:
            warn(f"{error}.")
            return None
        is_of_the_run = all(
            getattr(checkpoint.recipe, key) == getattr(model.recipe, key)
            for key in ("input", "layers", "members", "optimizer")
        )
        return checkpoint if is_of_the_run else None

    for path in reversed(paths := ranks.on_leader(RunFiles(folder).list_checkpoints)):
        if checkpoint := ranks.on_leader(partial(read, path)):
            checkpoint = checkpoint.own(strategy, plan)
            weights = weights_of(strategy.part_of(plan), checkpoint.tensors)
            # Another processor rounds the missed decay of lazy rows in its own way.
            alike = (np.allclose(weights[name], each, 1e-6, 1e-30) for name, each in model.weights.items())
            if all(ranks.gather(all(alike))):
                return checkpoint
    if paths:
        log.info(
            "No checkpoint in %s has the same weights as the model, so the optimiser's moments start at "
            "zero.",
            folder,
        )
    return None


def start_from(learner: Learner, recipe: Recipe, model: Model, checkpoint: Checkpoint | None) -> None:
    """Give a new run a model's weights, and the optimiser's moments if there is a checkpoint."""
    before, now = text.to_data(model.recipe), text.to_data(recipe)
    before["input"]["class_weights"] = now["input"].get("class_weights")
    if changes := list(_differences(before["input"], now["input"], "input")):
        raise InputError(
            f"the new run must read its inputs in the same way as the model: {'; '.join(changes)}"
        )
    if recipe.members != model.recipe.members:
        raise InputError(
            f"the model has {model.recipe.members} member(s), so the new run needs the same number"
        )
    weights = add_factorisers(
        learner.plan, transform_weights(learner.plan, _fold_dropped(learner.plan, model))
    )
    if unused := weights.keys() - {parameter.name for parameter in learner.plan.model_parameters}:
        raise InputError(f"the recipe has no tensor that matches {', '.join(sorted(unused))}")
    learner.set_weights(weights | clip_to_types(learner.plan, weights))
    for name in (update.parameter.name for update in learner.plan.updates):
        optimizer = layer_optimizer(recipe, recipe.layer_names.index(strip_member(name.rpartition(".")[0])))
        clip = highest(optimizer.clip_weights or 0) if name.endswith((".weights", ".bias")) else 0
        if clip and (largest := np.abs(weights[name]).max()) > np.float32(clip):
            raise InputError(
                f"{name} reaches {largest:.6g}, beyond clip_weights = {clip}; raise clip_weights"
            )
    warn_of_limits(learner.plan, weights)
    if checkpoint:
        plan = model._strategy.part_of(make_tensor_plan(checkpoint.recipe))
        if learner.take_over_moments(plan, checkpoint.tensors):
            log.info("The optimiser's moments come from the checkpoint of step %d.", checkpoint.steps)
        elif any(update.moments for update in learner.plan.updates):
            log.info("The checkpoint has no moments that fit this optimiser, so they start at zero.")


def _fold_dropped(plan: Plan, model: Model) -> Tensors:
    """The model's weights, with each shared layer folded in that the plan lacks or has at another size."""
    weights, shapes = dict(model.weights), {each.name: each.shape for each in plan.model_parameters}
    for parameter in make_tensor_plan(model.recipe).model_parameters:
        if parameter.transform and (shared := parameter.shared) and shapes.get(shared.name) != shared.shape:
            if shapes.get(parameter.name, parameter.shape) != parameter.shape:
                if shared.name in shapes:
                    continue  # the learner refuses the layer's new size, and names the first that differs
                raise InputError(
                    f"{parameter.layer} cannot lose its `shared_units` while it changes size or is split "
                    "among ranks"
                )
            weights[parameter.name] = parameter.transform.fold(weights[parameter.name], weights)
            del weights[shared.name]
    return weights


def warn_of_limits(plan: Plan, weights: Tensors) -> None:
    for parameter in (update.parameter for update in plan.updates if update.parameter.grid.limits):
        tensor = weights[parameter.name]
        folded = np.atleast_2d(parameter.transform.fold(tensor, weights) if parameter.transform else tensor)
        # The margin is for the lowest integer, which has no positive counterpart.
        limits = 1.01 * parameter.grid.limit_rows(len(folded))[:, np.newaxis]
        if beyond := np.count_nonzero((folded > limits) | (folded < -limits)):
            warn(f"{beyond:,} values of {parameter.name} do not fit their type in `export`, and are clipped.")


def take_imported_moments(learner: Learner, moments: Mapping[str, np.ndarray]) -> None:
    """Another trainer steps every row in every step, so no row has any decay to catch up on."""
    updates = []
    for update in learner.plan.updates:
        fitting = (
            each for each in update.moments if np.shape(moments.get(each, ())) == update.parameter.shape
        )
        updates.append(replace(update, moments=tuple(fitting), catch_up=None))
    counts = {"earlier_steps": np.array([_SETTLED_STEPS]), "steps": np.array([0])}
    if learner.take_over_moments(replace(learner.plan, operations=tuple(updates)), {**moments, **counts}):
        log.info("The optimiser's moments come from the imported checkpoint.")
    elif any(update.moments for update in learner.plan.updates):
        log.info("The checkpoint has no moments that fit this optimiser, so they start at zero.")
