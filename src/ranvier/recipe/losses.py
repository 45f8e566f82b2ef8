"""Losses. Each takes the last layer's raw outputs, and a batch's loss is its weighted mean over samples."""

import math
import operator
from functools import reduce
from typing import Annotated, ClassVar, Self

import numpy as np
from msgspec import Meta, structs

from ranvier.errors import InputError
from ranvier.plan.builder import Builder
from ranvier.plan.operands import Clock, Setting, Value
from ranvier.plan.operations import LoadTargets, Piece, RuleLoss, SoftmaxLoss
from ranvier.plan.rules import Number, Rule
from ranvier.recipe.activations import sigmoid
from ranvier.recipe.registry import trace_registered
from ranvier.recipe.schedules import Schedule, hyperparameter, share_hyperparameter
from ranvier.recipe.section import Name, NonNegative, Positive, Section, Share

_MOST_MARGIN = 20
_MOST_EXACT_CLASSES = 2**12


class BaseLoss(Section, frozen=True, kw_only=True):
    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        """What raw outputs, (rows, units), mean: probabilities, numbers or scores."""
        return outputs

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """The probabilities, for a loss that has them."""
        return self.predictions(outputs)

    def fix_at(self, clock: Clock) -> Self:
        """A copy with each schedule replaced by its value at the clock's one step, rounded to 12 decimals."""
        schedules = {key: value for key, value in structs.asdict(self).items() if callable(value)}
        return structs.replace(
            self, **{key: round(each(clock).item(), 12) for key, each in schedules.items()}
        )

    def sample_losses(self, outputs: np.ndarray, targets: np.ndarray, clock: Clock) -> np.ndarray:
        """The loss of each row in float64, with schedules read at the clock's one step."""
        rule, settings = self._rule()
        groups = np.split(targets.astype(np.float64), rule.arrays - 1, axis=1)
        losses, _ = rule.function(outputs.astype(np.float64), *groups, *(read(clock) for read in settings))
        return np.asarray(losses.sum(axis=1))

    def target_columns(self, units: int) -> tuple[int, ...]:
        """The numbers of target columns that suit a last layer of `units`."""
        return (units * (self._rule()[0].arrays - 1),)

    def lower(self, builder: Builder, outputs: Value) -> Value:
        rule, settings = self._rule()
        gradient = Value(outputs.width)
        builder.add(RuleLoss(gradient, outputs, rule, tuple(map(builder.setting, settings))))
        return gradient

    def target_width(self, units: int) -> int:
        """The number of target columns after class numbers are made one-hot."""
        return max(self.target_columns(units))

    def lower_losses(self, builder: Builder, outputs: Value, targets: Value) -> Value:
        """One column with each sample's loss."""
        rule, settings = self._rule()
        starts = range(0, targets.width, outputs.width)
        groups = [builder.concat(Piece(targets, start, outputs.width)) for start in starts]
        columns = [builder.setting(each) for each in settings]
        losses = builder.map(lambda *given: rule.function(*given)[0], outputs, *groups, settings=columns)
        return builder.reduce(losses)

    def lower_mistakes(self, builder: Builder, outputs: Value, targets: Value) -> Value:
        """One column that is above zero for each sample whose prediction is wrong."""
        raise InputError(
            "only a classifier's predictions count as right or wrong; instead, give the loss below which a "
            "sample is skipped"
        )

    def _rule(self) -> tuple[Rule, list[Setting]]:
        """A rule from (output, *targets, *settings) to (loss, gradient), and its settings."""
        raise NotImplementedError


class SquaredError(BaseLoss, frozen=True, kw_only=True, tag="squared-error"):
    """The sum over outputs of `(output - target)²`."""

    def _rule(self) -> tuple[Rule, list[Setting]]:
        return Rule(lambda z, y: ((z - y) * (z - y), 2 * (z - y)), arrays=2), []


class AbsoluteError(BaseLoss, frozen=True, kw_only=True, tag="absolute-error"):
    """The sum over outputs of `|output - target|`, which is smallest at the median."""

    def _rule(self) -> tuple[Rule, list[Setting]]:
        return Rule(lambda z, y: (np.abs(z - y), _sign(z - y)), arrays=2), []


class Quantile(BaseLoss, frozen=True, kw_only=True, tag="quantile"):
    """The pinball loss `max(q e, (q - 1) e)` of `e = target - output`. It is smallest at the `quantile` q."""

    quantile: Annotated[float, Meta(gt=0, lt=1)] = 0.5

    def _rule(self) -> tuple[Rule, list[Setting]]:
        def rule(z: Number, y: Number, quantile: Number) -> tuple[Number, Number]:
            slope = np.where(z > y, 1 - quantile, -quantile)
            return slope * (z - y), slope

        return Rule(rule, arrays=2, settings=1), [hyperparameter(self.quantile)]


def _sign(error: Number) -> Number:
    return np.where(error > 0, 1, np.where(error < 0, -1, 0))


class Poisson(BaseLoss, frozen=True, kw_only=True, tag="poisson"):
    """For counts: half the deviance, `y log(y / mean) - y + mean` with `mean = exp(output)`, over outputs."""

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(outputs))

    def _rule(self) -> tuple[Rule, list[Setting]]:
        def rule(z: Number, y: Number) -> tuple[Number, Number]:
            excess = np.exp(z) - y
            return y * (np.log(np.maximum(y, 1e-30)) - z) + excess, excess

        return Rule(rule, arrays=2), []


class BinaryCrossEntropy(BaseLoss, frozen=True, kw_only=True, tag="binary-cross-entropy"):
    """The sum over outputs of the cross-entropy between `sigmoid(output)` and a target in [0, 1]."""

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        return np.asarray(sigmoid(outputs))

    def lower_mistakes(self, builder: Builder, outputs: Value, targets: Value) -> Value:
        return builder.reduce(builder.map(lambda z, y: np.where(z * (y - 0.5) > 0, 0, 1), outputs, targets))

    def _rule(self) -> tuple[Rule, list[Setting]]:
        def rule(z: Number, y: Number) -> tuple[Number, Number]:
            return np.maximum(z, 0) - z * y + np.log1p(np.exp(-np.abs(z))), sigmoid(z) - y

        return Rule(rule, arrays=2), []


class SoftmaxCrossEntropy(BaseLoss, frozen=True, kw_only=True, tag="softmax-cross-entropy"):
    """The cross-entropy between `softmax(outputs)` and a class number from 0, or a row of probabilities."""

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        return _softmax(outputs)

    def sample_losses(self, outputs: np.ndarray, targets: np.ndarray, clock: Clock) -> np.ndarray:
        if targets.shape[1] > 1:
            return np.asarray(-(targets * _log_softmax(outputs.astype(np.float64))).sum(axis=1))
        # Among very many classes, float64 would take longer than the network.
        shifted = outputs if outputs.shape[1] > _MOST_EXACT_CLASSES else outputs.astype(np.float64)
        shifted = shifted - shifted.max(axis=1, keepdims=True)
        own = np.take_along_axis(shifted, targets.astype(np.intp), axis=1)[:, 0]
        return np.asarray(np.log(np.exp(shifted, out=shifted).sum(axis=1).astype(np.float64)) - own)

    def target_columns(self, units: int) -> tuple[int, ...]:
        return (1, units)

    def lower_losses(self, builder: Builder, outputs: Value, targets: Value) -> Value:
        shifted = self._less_the_targets(builder, outputs, targets)
        return builder.map(np.log, builder.reduce(builder.map(lambda z: np.exp(np.minimum(z, 60)), shifted)))

    def lower_mistakes(self, builder: Builder, outputs: Value, targets: Value) -> Value:
        """A row of probabilities with none above a half has no right answer."""
        chosen = builder.map(lambda y: np.where(y > 0.5, 1, 0), targets)
        shifted = self._less_the_targets(builder, outputs, chosen)
        rivals = builder.reduce(builder.map(lambda z, y: np.where(z >= 0, 1 - y, 0), shifted, chosen))
        return builder.map(lambda rivals, answers: rivals + 1 - answers, rivals, builder.reduce(chosen))

    def _less_the_targets(self, builder: Builder, outputs: Value, targets: Value) -> Value:
        """The outputs minus the right class's output, or minus their mean under the target probabilities."""
        wanted = builder.dot(outputs, targets)
        return builder.map(operator.sub, outputs, builder.broadcast(wanted, outputs.width))

    def lower(self, builder: Builder, outputs: Value) -> Value:
        if outputs.width < 2:
            raise InputError('softmax needs two or more outputs; for one, use "binary-cross-entropy"')
        gradient = Value(outputs.width)
        builder.add(SoftmaxLoss(gradient, outputs))
        return gradient


def _softmax(outputs: np.ndarray) -> np.ndarray:
    # In this order NumPy finds the peaks of many short rows sooner.
    shares = np.exp(outputs - np.maximum.reduce(np.asfortranarray(outputs), 1, keepdims=True))
    shares /= np.add.reduce(shares, 1, keepdims=True)
    return np.asarray(shares)


def _log_softmax(outputs: np.ndarray) -> np.ndarray:
    shifted = outputs - outputs.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


class ScoreResult(BaseLoss, frozen=True, kw_only=True, tag="score-result"):
    """`|sigmoid(output) - target| ** exponent`, for positions with a score and a game's result in [0, 1].

    The target is `result_weight * result + (1 - result_weight) * sigmoid(score / scale)`, and the predicted
    score is `scale * output`. With an `offset`, each sigmoid of a score becomes the expected points of a
    win-rate model: the mean of the sigmoids of `score - offset` and `score + offset`. The teacher's scores
    may have their own scale and offset. An estimate above the target costs `1 + asymmetry` times as much. If
    the teacher's expected points are `p`, the loss is weighted by
    `1 + emphasis * ((p - ½)² p (1 - p)) ** emphasis_power`.
    """

    result_weight: Share | Schedule = 0.75
    scale: Positive = 400
    exponent: Annotated[float, Meta(gt=0, le=100)] | Schedule = 2
    offset: NonNegative = 0
    teacher_scale: Positive | None = None
    teacher_offset: NonNegative | None = None
    asymmetry: Annotated[float, Meta(gt=-1, le=100)] = 0
    emphasis: Annotated[float, Meta(ge=0, le=1e6)] = 0
    emphasis_power: Annotated[float, Meta(gt=0, le=10)] = 0.5

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        return outputs * np.float32(self.scale)

    def lower(self, builder: Builder, outputs: Value) -> Value:
        if outputs.width != 1:
            raise InputError(f"score-result needs one output, but the last layer gives {outputs.width}")
        return super().lower(builder, outputs)

    def _rule(self) -> tuple[Rule, list[Setting]]:
        def rule(z: Number, score: Number, result: Number, *settings: Number) -> tuple[Number, Number]:
            result_weight, exponent = settings
            teacher, _ = _expect_points(score * (1 / teacher_scale), teacher_offset / teacher_scale)
            points, slope = _expect_points(z, self.offset / self.scale)
            error = points - (result_weight * result + (1 - result_weight) * teacher)
            loss, derivative = (error * error, 2 * error) if self.exponent == 2 else _power(error, exponent)
            if self.asymmetry:
                factor = np.where(error > 0, 1 + self.asymmetry, 1)
                loss, derivative = loss * factor, derivative * factor
            if self.emphasis:
                spread = np.maximum(np.square(teacher - 0.5) * teacher * (1 - teacher), 1e-30)
                factor = 1 + self.emphasis * spread**self.emphasis_power
                loss, derivative = loss * factor, derivative * factor
            return loss, derivative * slope

        teacher_scale = self.teacher_scale or self.scale
        teacher_offset = self.offset if self.teacher_offset is None else self.teacher_offset
        result_weight = share_hyperparameter("result_weight", self.result_weight, up_to_one=True)
        return Rule(rule, arrays=3, settings=2), [result_weight, hyperparameter(self.exponent)]


def _expect_points(x: Number, offset: float) -> tuple[Number, Number]:
    """The chance of a win plus half that of a draw, and its derivative."""
    if not offset:
        return (points := sigmoid(x)), points * (1 - points)
    win, no_loss = sigmoid(x - offset), sigmoid(x + offset)
    return (win + no_loss) * 0.5, (win * (1 - win) + no_loss * (1 - no_loss)) * 0.5


def _power(error: Number, exponent: Number) -> tuple[Number, Number]:
    """`|error| ** exponent`, and its derivative."""
    size = np.maximum(np.abs(error), 1e-30)
    lesser_power = np.exp((exponent - 1) * np.log(size))
    return lesser_power * np.abs(error), exponent * lesser_power * _sign(error)


class WinDrawLoss(BaseLoss, frozen=True, kw_only=True, tag="win-draw-loss"):
    """The cross-entropy of a softmax over win, draw and loss, for the side to move.

    Each position has a score and a game's result. The target is the result, with the weight `result_weight`,
    blended with the chances that the score gives: `sigmoid((score - draw_margin) / scale)` for a win, the
    same of `-score` for a loss, and the rest for a draw. The predicted score is the one whose chances give as
    many points as the network's do.
    """

    result_weight: Share | Schedule = 1
    scale: Positive = 400
    draw_margin: NonNegative = 270

    OUTCOMES: ClassVar = ("win", "draw", "loss")

    def __post_init__(self) -> None:
        if self.draw_margin > _MOST_MARGIN * self.scale:
            raise InputError(
                f"`draw_margin` is more than {_MOST_MARGIN} times `scale`, so nearly every score would "
                "mean a draw; give both in the units of the scores"
            )

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return _softmax(outputs)

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        """The score, by inverting `_expect_points`. `h` is half the log-odds of the expected points."""
        win, draw, loss = np.hsplit(outputs.astype(np.float64), 3)
        ours, theirs = (np.logaddexp(each, draw - math.log(2)) for each in (win, loss))
        h = np.clip((ours - theirs) / 2, -300, 300)
        scores = self.scale * (h + np.arcsinh(math.cosh(self.draw_margin / self.scale) * np.sinh(h)))
        return np.asarray(scores, outputs.dtype)

    def read_results(self, targets: np.ndarray) -> np.ndarray:
        """The games' results, with a column for each outcome."""
        return np.column_stack(_split_result(targets[:, 1]))

    def sample_losses(self, outputs: np.ndarray, targets: np.ndarray, clock: Clock) -> np.ndarray:
        columns = np.hstack([outputs, targets], dtype=np.float64).T
        return np.asarray(self._compare(*columns, hyperparameter(self.result_weight)(clock))[0])

    def target_columns(self, units: int) -> tuple[int, ...]:
        return (2,)

    def lower(self, builder: Builder, outputs: Value) -> Value:
        if outputs.width != 3:
            raise InputError(f"win-draw-loss needs three outputs, but the last layer gives {outputs.width}")
        builder.add(LoadTargets(targets := Value(2)))
        losses, *gradients = self._lower_comparison(builder, outputs, targets)
        # The mean of this column is the loss, so its gradient is each sample's share of the batch.
        as_given = Rule(lambda loss, score, result: (loss, 1), arrays=3)
        builder.add(RuleLoss(shares := Value(1), losses, as_given))
        return builder.concat(*(builder.map(operator.mul, each, shares) for each in gradients))

    def lower_losses(self, builder: Builder, outputs: Value, targets: Value) -> Value:
        return self._lower_comparison(builder, outputs, targets)[0]

    def _lower_comparison(self, builder: Builder, outputs: Value, targets: Value) -> list[Value]:
        pieces = (Piece(each, column, 1) for each in (outputs, targets) for column in range(each.width))
        columns = [builder.concat(piece) for piece in pieces]
        weight = builder.setting(share_hyperparameter("result_weight", self.result_weight, up_to_one=True))
        return [
            builder.map(lambda *given, at=at: self._compare(*given)[at], *columns, settings=[weight])
            for at in range(4)
        ]

    def _compare(self, *given: Number) -> tuple[Number, ...]:
        """The loss, and its derivative along each output."""
        *logits, score, result, result_weight = given
        win, loss = (sigmoid((each - self.draw_margin) * (1 / self.scale)) for each in (score, -score))
        # A drawn position without a score gets a tiny one from its reader, and should teach only a draw.
        weight = np.where((score > 0) & (score < 1e-6), 1, result_weight)
        pairs = zip(_split_result(result), (win, 1 - win - loss, loss), strict=True)
        wanted = [weight * actual + (1 - weight) * expected for actual, expected in pairs]
        shifted = [each - reduce(np.maximum, logits) for each in logits]
        log_total = np.log(reduce(operator.add, map(np.exp, shifted)))
        logs = [(each - log_total, target) for each, target in zip(shifted, wanted, strict=True)]
        entropy = -reduce(operator.add, (log * target for log, target in logs))
        return entropy, *(np.exp(log) - target for log, target in logs)


def _split_result(result: Number) -> tuple[Number, Number, Number]:
    """The shares of a win, a draw and a loss. A result between two of them is a mixture of those two."""
    lead = 2 * result - 1
    return np.maximum(lead, 0), 1 - np.abs(lead), np.maximum(-lead, 0)


class Ranking(BaseLoss, frozen=True, kw_only=True, tag="ranking"):
    """`h = max(0, margin - s⁺ + s⁻)`, or `h² / 2` if `squared`, for a network with one output.

    `s⁺` scores a window of words, and `s⁻` the same with a randomly drawn word in its centre (Collobert and
    Weston, 2008). The plan's outputs are both scores. A sample's target multiplies the margin, and is 1.
    Training draws the fraction `zipf` of those words roughly by Zipf's law. All other draws are uniform.
    """

    margin: Positive | Schedule = 1
    squared: bool = False
    zipf: Share = 0

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, :1]

    def sample_losses(self, outputs: np.ndarray, targets: np.ndarray, clock: Clock) -> np.ndarray:
        return super().sample_losses(-np.diff(outputs.astype(np.float64)), targets, clock)

    def target_columns(self, units: int) -> tuple[int, ...]:
        return (1,)

    def lower(self, builder: Builder, outputs: Value) -> Value:
        real, corrupted = (builder.concat(Piece(outputs, column, 1)) for column in (0, 1))
        derivative = super().lower(builder, builder.map(operator.sub, real, corrupted))
        return builder.concat(Piece(derivative, 0, 1), Piece(builder.map(operator.neg, derivative), 0, 1))

    def _rule(self) -> tuple[Rule, list[Setting]]:
        def rule(lead: Number, wanted: Number, margin: Number) -> tuple[Number, Number]:
            h = np.maximum(margin * wanted - lead, 0)
            return (0.5 * h * h, -h) if self.squared else (h, np.where(h > 0, -1, 0))

        return Rule(rule, arrays=2, settings=1), [hyperparameter(self.margin)]


class CustomLoss(BaseLoss, frozen=True, kw_only=True, tag="custom"):
    """The sum over outputs of the user's `function(output, target)`, which has been given to `register`.

    A table's target is standardised by `mean` and `deviation`, which are taken from the data if left out.
    The function still gets both of its arguments in the target's own units.
    """

    function: Name
    mean: Annotated[float, Meta(ge=-1e30, le=1e30)] | None = None
    deviation: Positive | None = None

    def _rule(self) -> tuple[Rule, list[Setting]]:
        function = trace_registered(self.function, "loss", 2)
        if self.mean is None and self.deviation is None:
            return Rule(function, arrays=2), []

        def rule(
            z: Number, y: Number, mean: Number, deviation: Number, unit: Number
        ) -> tuple[Number, Number]:
            loss, derivative = function(z * deviation + mean, y * deviation + mean)
            return loss, derivative * unit

        # The gradient is about 1 at an error of one deviation, so that the target's units change no step.
        mean, deviation = self.mean or 0, self.deviation or 1
        with np.errstate(all="ignore"):
            pair = np.array([mean, mean + deviation], np.float64)
            slope = float(np.abs(function(pair, pair[::-1])[1]).mean())
        unit = 1 / slope if 0 < slope < math.inf else deviation
        return Rule(rule, arrays=2, settings=3), list(map(hyperparameter, (mean, deviation, unit)))


Loss = (
    SquaredError
    | AbsoluteError
    | Quantile
    | Poisson
    | BinaryCrossEntropy
    | SoftmaxCrossEntropy
    | ScoreResult
    | WinDrawLoss
    | Ranking
    | CustomLoss
)
