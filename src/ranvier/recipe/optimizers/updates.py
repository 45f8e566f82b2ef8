"""Lowers what follows the gradients: transforms, clipping, and each parameter's update."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

import numpy as np
from msgspec import structs

from ranvier.errors import InputError
from ranvier.plan.builder import Builder
from ranvier.plan.operands import LOSS_SCALE, Clock, GradientOf, Operand, Parameter, Setting, Value
from ranvier.plan.operations import Factors, HostStage, LazyDecay, LimitNorms, RunningLog, Update
from ranvier.plan.rules import Number, Rule
from ranvier.recipe.optimizers.base import BaseOptimizer
from ranvier.recipe.registry import check_returned, get_registered
from ranvier.recipe.schedules import highest, hyperparameter, positive_hyperparameter, share_hyperparameter


def lower_updates(
    builder: Builder,
    optimizers: Mapping[Parameter, BaseOptimizer],
    common: BaseOptimizer,
    compensates: bool = True,
) -> None:
    """`common` is the recipe's own optimiser, from which a layer's may differ."""
    if len({optimizers[table].sparse_updates for table in builder.tables if table in optimizers}) > 1:
        raise InputError("optimizer: all sparse layers must have the same `sparse_updates`")
    tables = {table.layer for table in builder.tables}
    for parameter, optimizer in optimizers.items():
        with _error_context(parameter, optimizer is common):
            reaches_a_table = parameter.layer in tables or (
                tables and optimizer.row_rates == common.row_rates
            )
            if optimizer.row_rates and not reaches_a_table:
                raise InputError("`row_rates` is only for the weights of a sparse or embedding layer")
            if optimizer.transform:
                _lower_transform(builder, parameter, optimizer.transform)
    for kind in dict.fromkeys(type(each) for each in optimizers.values()):
        kind.lower_directions(builder, {key: each for key, each in optimizers.items() if type(each) is kind})
    gradient_squares = _gradient_squares(builder, optimizers, common)
    input_squares: dict[str, int] = {}
    for parameter, optimizer in optimizers.items():
        with _error_context(parameter, optimizer is common):
            if optimizer.input_norm_power and parameter.layer not in input_squares:
                input_squares[parameter.layer] = _input_squares(builder, parameter.layer)
    builder.operations += builder.before_updates
    for parameter, optimizer in optimizers.items():
        with _error_context(parameter, optimizer is common):
            measured = {
                "gradients": gradient_squares.get(parameter),
                "inputs": input_squares.get(parameter.layer),
            }
            _lower_update(builder, parameter, optimizer, measured, compensates)
    for stage in (each for each in builder.after_updates if isinstance(each, HostStage)):
        for key in filter(
            None, (_find_copy(optimizers[each]) for each in optimizers if each in stage.writes)
        ):
            raise InputError(f"optimizer: {stage.name} rescales its weights, so they cannot have `{key}`")
    builder.operations += builder.after_updates


@contextmanager
def _error_context(parameter: Parameter, is_common: bool) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"optimizer{'' if is_common else f' of {parameter.layer}'}: {error}") from None


def _lower_transform(builder: Builder, parameter: Parameter, name: str) -> None:
    function, gradient = get_registered(name, "transform"), GradientOf(parameter)

    def transform(settings: np.ndarray, arrays: Mapping[Operand, np.ndarray]) -> None:
        given = arrays[gradient]
        given[...] = check_returned(name, "the gradient", function(given, parameter.name), given.shape)

    builder.add(HostStage(f"the transform {name}", transform, (gradient,), (gradient,)))


def _gradient_squares(
    builder: Builder, optimizers: Mapping[Parameter, BaseOptimizer], common: BaseOptimizer
) -> dict[Parameter, int]:
    """The layers that keep the recipe's limit are measured together, and each other one alone."""
    groups = defaultdict(list)
    for parameter, optimizer in optimizers.items():
        if optimizer.clip_gradients:
            groups[None if optimizer.clip_gradients == common.clip_gradients else parameter.layer].append(
                parameter
            )
    columns = [builder.sum_of_squares(*map(GradientOf, group)) for group in groups.values()]
    return {each: column for group, column in zip(groups.values(), columns, strict=True) for each in group}


def _input_squares(builder: Builder, layer: str) -> int:
    inputs = [use.inputs for use in builder.uses if use.weights.layer == layer]
    values = [each for each in inputs if isinstance(each, Value)]
    if not values:
        raise InputError(
            f"`input_norm_power` is for dense layers, but {layer} is not dense; set it only on dense layers"
        )
    return builder.sum_of_squares(*values)


def _lower_update(
    builder: Builder,
    parameter: Parameter,
    optimizer: BaseOptimizer,
    measured: Mapping[str, int | None],
    compensates: bool,
) -> None:
    if not parameter.decays:
        optimizer = structs.replace(optimizer, weight_decay=0)
    method, is_matrix = optimizer._method(), len(parameter.shape) == 2
    is_lazy = parameter in builder.tables and optimizer.sparse_updates == "lazy"
    copy, factors = _find_copy(optimizer), _factors(builder, parameter, optimizer)
    own = _settings(builder, parameter, optimizer)
    momentum = method.momentum if is_lazy and compensates else None
    if momentum and not method.coast:
        own["reach"] = lambda clock: (decay := method.moments[momentum](clock)) / (1 - decay)
    if builder.has_races and method.least_square:
        own["least_square"] = method.least_square
    columns = {name: builder.setting(each) for name, each in own.items()} | {"loss_scale": LOSS_SCALE}
    columns |= {name: column for name, column in measured.items() if column is not None}
    kept, copies = own["kept"], {"average": own["lag"]} if copy == "averaging" else {}
    if copy == "lookahead":
        kept = _share_decay(own["kept"], optimizer.lookahead)
        copies = {"slow": lambda clock: kept(clock) * own["apart"](clock)}
    decays = method.moments | copies

    limits = parameter.grid.limit_rows(parameter.rows) if parameter.grid.limits else None
    limit = math.inf if limits is None else float(limits.min())
    by_row = limits is not None and parameter in builder.tables and bool(limits.max() > limit)

    arrays = len(decays) + bool(factors) + by_row + bool(momentum)  # after the gradient and the weights

    def step(gradient: Number, old: Number, *others: Number) -> tuple[Number, ...]:
        moments, rest = others[: len(method.moments)], others[arrays:]
        rate, *settings = rest[: len(method.settings)]
        now = dict(zip(columns, rest[len(method.settings) :], strict=True))
        if optimizer.clip_gradients:
            gradient = gradient * (now["limit"] / np.maximum(np.sqrt(now["gradients"]), now["limit"]))
        if optimizer.l2_penalty and is_matrix:
            gradient = gradient + now["l2"] * now["loss_scale"] * old
        if "factor" in now:
            rate = rate * now["factor"]
        if factors:
            rate = rate * others[len(decays)]
        if optimizer.input_norm_power:
            squares = now["inputs"] + now["rows"]
            rate = rate / (squares if optimizer.input_norm_power == 2 else np.sqrt(squares))
        if "least_square" in now:  # one worker's mean may have met another's square, such as zero
            *means, square = moments
            moments = (
                *means,
                reduce(np.maximum, (now["least_square"] * each * each for each in means), square),
            )
        move, *results = method.move(gradient, *moments, rate, *settings)
        if momentum and method.coast:
            move = move + method.coast(*results, rate, *settings) * (1 - others[arrays - 1])
        elif momentum:
            # Left alone, momentum would go on to move a row by `reach` times its last move. The row gets the
            # share of that which the steps since its last update would have made.
            coasting = results[-1] * now["reach"] / (1 + now["reach"]) if method.nesterov else move
            move = move + coasting * (now["reach"] * (1 - others[arrays - 1]))
        weights = (old * now["kept"] if optimizer.weight_decay else old) + move
        if optimizer.l1_penalty:
            weights = weights - np.clip(weights, -now["l1"], now["l1"])
        if optimizer.clip_weights:
            weights = np.clip(weights, -now["clip"], now["clip"])
        if limits is not None:
            fitting = others[len(decays) + bool(factors)] if by_row else limit
            weights = np.clip(weights, -fitting, fitting)
        if copy:  # held as its distance from the weights, which shrinks by itself in a lazy row
            distance = others[len(method.moments)] - (weights - old)
            results.append(distance * now["lag" if copy == "averaging" else "apart"])
        if copy == "lookahead":
            weights = weights + distance * ((1 - optimizer.lookahead) * (1 - now["apart"]))
        return weights, *results

    moments = {f"{parameter.name}.{name}": factor for name, factor in decays.items()}
    settings = (*map(builder.setting, method.settings), *columns.values())
    catch_up = _catch_up(builder, parameter, {parameter.name: kept, **moments}) if is_lazy else None
    if catch_up and momentum:
        catch_up = replace(catch_up, shown=1 + list(decays).index(momentum))
    if catch_up and copy == "lookahead":
        catch_up = replace(catch_up, released=len(decays), released_share=1 - optimizer.lookahead)
    rule = Rule(step, 2 + arrays, len(settings))
    offset = list(moments)[-1] if copy else None
    builder.add(
        Update(
            parameter, tuple(moments), rule, settings, catch_up, factors, offset, limits if by_row else None
        )
    )
    if optimizer.max_norm and is_matrix:
        if is_lazy:
            raise InputError(
                f"`max_norm` reads every row of {parameter.layer} at each step; set it only on the dense "
                'layers, or set sparse_updates = "dense"'
            )
        if copy:
            raise InputError(
                f"`max_norm` cannot be combined with `{copy}`, which keeps a second copy of the weights; use "
                "only one of them"
            )
        builder.add(LimitNorms(parameter, builder.setting(positive_hyperparameter(optimizer.max_norm))))


def _find_copy(optimizer: BaseOptimizer) -> str | None:
    """The key that keeps a second copy of the weights, which becomes the model's weights."""
    keys = [key for key in ("averaging", "lookahead") if getattr(optimizer, key) != 1]
    if len(keys) > 1:
        raise InputError(
            "`averaging` and `lookahead` cannot be combined, because each one decides the model's final "
            "weights; use only one of them"
        )
    return keys[0] if keys else None


def _share_decay(kept: Setting, share: float) -> Setting:
    """What is left of a step's weight decay after lookahead. An idle row's two copies take that at once."""
    return lambda clock: 1 - share * (1 - kept(clock))


def _settings(builder: Builder, parameter: Parameter, optimizer: BaseOptimizer) -> dict[str, Setting]:
    """The settings that the optimiser's keys need. A key that is off costs nothing."""
    matrices = (each for each in builder.trained if each.layer == parameter.layer and len(each.shape) == 2)
    weights = next(matrices, parameter)
    by_fan_in = (weights.rows - weights.virtual_rows + 1) ** -optimizer.fan_in_power
    if (
        highest(optimizer.learning_rate) * highest(optimizer.rate_factor) * highest(optimizer.weight_decay)
        >= 1
    ):
        raise InputError("learning_rate times weight_decay must be below 1, or a step erases the weights")

    def factor(clock: Clock) -> Number:
        return hyperparameter(optimizer.rate_factor)(clock) * by_fan_in

    def times_rate(key: Setting, clock: Clock) -> Number:
        return hyperparameter(optimizer.learning_rate)(clock) * factor(clock) * key(clock)

    own: dict[str, Setting] = {
        "kept": lambda clock: 1 - times_rate(hyperparameter(optimizer.weight_decay), clock)
    }
    if optimizer.rate_factor != 1 or optimizer.fan_in_power:
        own["factor"] = factor
    if optimizer.input_norm_power:
        own["rows"] = lambda clock: clock.rows
    if optimizer.l1_penalty:
        own["l1"] = lambda clock: times_rate(hyperparameter(optimizer.l1_penalty), clock)
    if optimizer.l2_penalty:
        own["l2"] = hyperparameter(optimizer.l2_penalty)
    if optimizer.clip_weights:
        own["clip"] = hyperparameter(optimizer.clip_weights)
    if optimizer.clip_gradients:
        own["limit"] = positive_hyperparameter(optimizer.clip_gradients)
    if optimizer.averaging != 1:
        share = share_hyperparameter("averaging", optimizer.averaging, up_to_one=True)
        own["lag"] = lambda clock: np.where(clock.step % optimizer.average_every, 1, 1 - share(clock))
    if optimizer.lookahead != 1:
        own["apart"] = lambda clock: np.where(clock.step % optimizer.lookahead_every, 1, 0)
    return own


def _factors(builder: Builder, parameter: Parameter, optimizer: BaseOptimizer) -> Factors | None:
    tiers, (low, high) = optimizer.row_rates * (parameter in builder.tables), optimizer.random_rate_powers
    if low > high:
        raise InputError(f"`random_rate_powers` runs from {low} down to {high}; give the lower one first")
    if not (tiers or low or high):
        return None
    rows = np.ones(parameter.rows, np.float32)
    for stop, factor in sorted(tiers, reverse=True):
        rows[:stop] = factor
    # Keyed by the layer, so that a unit's bias has the factor of its weights, in a resumed run too.
    bits = np.random.Philox(key=builder.seed << 32 | zlib.crc32(parameter.layer.encode()))
    powers = np.random.Generator(bits).integers(low, high + 1, parameter.units)
    return Factors(rows, (float(optimizer.random_rate_base) ** powers).astype(np.float32))


def _catch_up(builder: Builder, table: Parameter, decays: Mapping[str, Setting]) -> LazyDecay:
    before, after = (
        tuple(builder.setting(RunningLog(f"{name}.clock", decays[name], now)) for name in decays)
        for now in (False, True)
    )
    return LazyDecay(f"{table.name}.seen", before, after)
