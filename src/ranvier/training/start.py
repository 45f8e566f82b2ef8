"""`train`: from a user's arguments to a running loop."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from ranvier.backends.engine import Hardware
from ranvier.cluster.ranks import Ranks, world
from ranvier.cluster.setup import choose_strategy, compare, share_machine
from ranvier.cluster.strategy import Strategy
from ranvier.data import Data, Dataset, cache_in_memory, draw_pass, subsample
from ranvier.data.preprocessor import Label
from ranvier.errors import InputError, spell_option, warn
from ranvier.export.custom import check_layout
from ranvier.export.limits import add_layout, check_rounding
from ranvier.models.checkpoint import RunState
from ranvier.models.memory import check_buffer, check_memory
from ranvier.models.model import Model, PathLike
from ranvier.models.run_folder import RunFolder
from ranvier.plan.operations import Plan
from ranvier.preprocessing.decisions import make_decider
from ranvier.preprocessing.prepare import prepare
from ranvier.preprocessing.request import Prepared, Request
from ranvier.preprocessing.scaling import find_loss_unit
from ranvier.preprocessing.shapes import make_plan
from ranvier.recipe import Bucket, Cluster, Dense, Recipe, builtin, text
from ranvier.training.calibration import calibrate, check_temperature
from ranvier.training.callbacks import Callback
from ranvier.training.checkpointer import Checkpointer
from ranvier.training.epochs import Epochs
from ranvier.training.held_out import HeldOutRows
from ranvier.training.loop import Loop
from ranvier.training.origin import Origin
from ranvier.training.own_code import hash_own_code
from ranvier.training.run import ActiveRun
from ranvier.training.validation import Metric, Validation

log = logging.getLogger("ranvier")


def train(
    recipe: Recipe | PathLike | None,
    data: Data,
    target: Data | None = None,
    *,
    sample_weight: Data | None = None,
    group: Data | None = None,
    valid: Data | float | None = None,
    valid_target: Data | None = None,
    changes: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    init: PathLike | None = None,
    vectors: PathLike | None = None,
    threads: int | None = None,
    device: str = "cpu",
    callbacks: Sequence[Callback] = (),
    metrics: Sequence[Metric] = (),
    positive: Label | None = None,
) -> Model:
    """Train a network. With `out`, the run's files are kept in that folder.

    `recipe` is a `Recipe`, a built-in name or a file. If it is None, the recipe comes from the run to
    `resume` or from the model in `init`, or else it is chosen from the data. `changes` then replaces values
    by dotted key.

    `data` and its labels are arrays, sparse matrices, paths or lists of paths. `valid` is validation data, or
    the fraction of `data` to hold out. A table's rows with the same `group` are held out together.
    A list of strings with a `target` is read as texts. `vectors` is a file of pretrained word vectors that
    their words start from.

    The `metrics` are measured on the validation data after every epoch. Each is a name that `evaluate`
    returns, or a function of the targets and the predictions. `positive` is the positive class for the
    metrics, and is stored in the model.

    Ctrl-C, SIGTERM and SIGHUP take their usual effect after the run is saved.
    Under `mpiexec` or `srun`, every rank must make this call, and the ranks share the run.
    """
    ranks, changes = world(), {**(changes or {}), **({} if positive is None else {"positive": positive})}
    with ranks.together(), ExitStack() as stack:
        _check_hooks(callbacks, metrics)
        _check_arguments(out, resume, overwrite)
        if init is not None and vectors is not None:
            raise InputError(f"{spell_option('init')} and {spell_option('vectors')} cannot be used together")
        asked = None if recipe is None else builtin.find(recipe)
        ranks.timeout_seconds = _find_early_timeout(asked, changes)
        hardware = share_machine(Hardware(device, threads), ranks).present()
        folder = None
        if out is not None and not ranks.rank:
            folder = RunFolder(Path(out), resume=resume, overwrite=overwrite)
            stack.callback(folder.release)
        origin = Origin(ranks, folder, None if init is None else Path(init))
        if origin.resumes and origin.recipe and recipe in builtin.names():  # which may have changed since
            changes = {"precision": origin.recipe.precision, **changes}
        if origin.has_older_version_of(recipe):
            asked = None

        # Read, split and fit.
        labels = target, sample_weight, valid, valid_target
        earlier = origin.recipe, origin.fitted, origin.splits_by_content
        pretrained = None if vectors is None or origin.resumes else Path(vectors)
        request = Request(data, *labels, asked, changes, *earlier, group, pretrained)
        prepared = prepare(request)
        recipe = add_layout(prepared.recipe, None if "export" in changes else origin.recipe)
        fitted = prepared.fitted
        prepared = replace(prepared, recipe=recipe)
        check_rounding(recipe, fitted)
        check_temperature(recipe)
        if metrics and not prepared.valid:
            raise InputError("`metrics` are measured on validation data; give some with `valid`")
        ranks.timeout_seconds = recipe.cluster.timeout_seconds
        _compare_jobs(ranks, prepared, device, metrics)
        make_decider(recipe, prepared.outputs, fitted)  # a mistake in it should not wait for a prediction

        # Lower.
        plan = make_plan(recipe, training=True)
        _warn_of_shared_units(recipe)
        strategy = choose_strategy(recipe, plan, ranks, hardware)
        check_memory(strategy.part_of(plan), ranks.size if strategy.splits_batch else 1)
        if recipe.export:  # a mistake in it should not wait for the run's end
            check_layout(recipe, recipe.export)

        # Restore.
        run = origin.continue_run(recipe, _begin_run(prepared, request, hardware), strategy, plan)
        hardware = replace(hardware, partials=run.partials)
        held_out = _cache_held_out(prepared)
        finish = partial(calibrate, own_data=prepared.own_data, held_out=held_out)
        if model := origin.find_finished_model(recipe, fitted, hardware, strategy, plan):
            return _save_again(folder, finish(model), strategy)
        training = _cache_training(prepared, held_out, plan, ranks.size if strategy.splits_batch else 1)
        learner = stack.enter_context(closing(strategy.learner(plan, recipe.seed, hardware)))
        epochs = stack.enter_context(closing(Epochs(training, recipe, run, learner.prefetch, strategy)))
        best = origin.restore(learner, recipe, hardware, strategy)
        if prepared.start:
            learner.set_weights(learner.weights() | strategy.own(plan, prepared.start))

        # Loop.
        validation = None
        if held_out:
            weights = learner.weights()
            validation = Validation(recipe, fitted, held_out, weights, hardware, strategy, metrics)
            stack.callback(validation.close)
            validation.rehearse(weights)
            del weights
        active = ActiveRun(recipe, fitted, run, best, learner, hardware, strategy)
        loop = Loop(active, epochs, validation, Checkpointer(active, folder, finish, data), callbacks)
        del best  # the loop frees it when it has a better one
        if origin.has_another_objective:
            loop.measure_baseline()
        return loop.finish()


def _check_arguments(out: PathLike | None, resume: bool, overwrite: bool) -> None:
    if resume and overwrite:
        raise InputError(
            f"{spell_option('resume', True)} and {spell_option('overwrite', True)} cannot be used together"
        )
    if resume and out is None:
        raise InputError("`resume` needs `out`, the folder of the run")


def _warn_of_shared_units(recipe: Recipe) -> None:
    """`shared_units` is easily forgotten when a stack's `units` or its number of buckets is changed."""
    names = recipe.layer_names
    layers = dict(zip(names, recipe.layers, strict=True))
    for before, bucket in zip(names, recipe.layers[1:], strict=False):
        stack = layers.get(name := bucket.inputs[0] if bucket.inputs else before)
        if isinstance(bucket, Bucket) and isinstance(stack, Dense) and stack.units and stack.shared_units:
            units = stack.units // bucket.buckets
            if stack.shared_units != units:
                warn(
                    f"{name} has `shared_units` = {stack.shared_units}, but each of its {bucket.buckets} "
                    f"buckets has {units} units; the two numbers are usually equal."
                )


def _check_hooks(callbacks: object, metrics: object) -> None:
    if not (isinstance(callbacks, Sequence) and all(isinstance(each, Callback) for each in callbacks)):
        raise InputError(
            f"`callbacks` must be a list of Callback objects, such as [MyCallback()], not {callbacks!r}"
        )
    is_list = isinstance(metrics, Sequence) and not isinstance(metrics, str)
    if not (
        is_list and all(isinstance(each, str) or callable(each) for each in cast(Sequence[Any], metrics))
    ):
        raise InputError(
            "`metrics` must be a list of names, such as ['accuracy'], or of functions of "
            f"(targets, predictions), not {metrics!r}"
        )


def _find_early_timeout(asked: Recipe | None, changes: Mapping[str, Any]) -> float:
    """A timeout to use until the recipe is known, since reading a large checkpoint can be slow."""
    if (seconds := changes.get("cluster.timeout_seconds")) is None:
        return (asked.cluster if asked else Cluster()).timeout_seconds
    return text.convert(
        {"timeout_seconds": text.plain(seconds)}, Cluster, "recipe", "cluster"
    ).timeout_seconds


def _begin_run(prepared: Prepared, request: Request, hardware: Hardware) -> RunState:
    return RunState(
        prepared.training.fingerprint,
        prepared.valid.fingerprint if prepared.valid else None,
        hardware.partials,
        own_code=hash_own_code(prepared.recipe),
        loss_unit=find_loss_unit(prepared.recipe, prepared.fitted),
        splits_by_content=request.splits_by_content,
    )


def _cache_held_out(prepared: Prepared) -> HeldOutRows | None:
    if not prepared.valid:
        return None
    recipe, room = prepared.recipe, prepared.recipe.shuffle_buffer_mb * 2**20
    if folds := prepared.folds:
        return HeldOutRows(
            prepared.valid, {at: cache_in_memory(folds[at], room / len(folds)) for at in folds}
        )
    return HeldOutRows(cache_in_memory(subsample(prepared.valid, recipe.filter.skip, recipe.seed), room))


def _cache_training(prepared: Prepared, held_out: HeldOutRows | None, plan: Plan, shards: int) -> Dataset:
    """Keeps in memory what fits there, and says how much there is to train on."""
    recipe, training = prepared.recipe, prepared.training
    buffer_bytes = recipe.shuffle_buffer_mb * 2**20
    check_buffer(training, buffer_bytes, shards)
    if not training.counted and (recipe.interleave or len(training.parts) == 1):
        training = cache_in_memory(training, buffer_bytes)  # or it would be decoded anew for each pass
    weights = sum(math.prod(parameter.shape) for parameter in plan.model_parameters)
    samples = _spell_count(draw_pass(training, recipe.filter.skip, recipe.seed))
    members = f" in {recipe.members} members" * (recipe.members > 1)
    valid = f", validating on {_spell_count(held_out.whole)}" if held_out else ""
    if held_out and held_out.folds:
        valid += ", of which each member holds out a different part"
    log.info("Training %s", f"{weights:,} weights{members} on {samples} samples{valid}.")
    return training


def _compare_jobs(ranks: Ranks, prepared: Prepared, device: str, metrics: Sequence[Metric]) -> None:
    valid = prepared.valid
    job = {
        "device": device,
        "number of metrics": len(metrics),
        "fingerprint of the data": prepared.training.fingerprint,
    }
    job["fingerprint of the validation data"] = valid and valid.fingerprint
    compare(ranks, job | text.by_dotted_key(prepared.recipe))


def _spell_count(dataset: Dataset) -> str:
    return f"{dataset.rows:,}" if dataset.counted else f"about {float(f'{dataset.rows:.2g}'):,.0f}"


def _save_again(folder: RunFolder | None, model: Model, strategy: Strategy) -> Model:
    """A run can be killed between its last checkpoint and its model file, so write that again."""

    def write(weights: Mapping[str, Any]) -> None:
        assert folder
        folder.begin(model.recipe, model.history)
        folder.save_model(model.recipe, model.fitted, weights)

    strategy.with_whole(make_plan(model.recipe, training=True), write, model.weights)
    return model
