"""A last layer for very many labels, of which training scores only a few."""

import math
import operator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from ranvier.errors import InputError
from ranvier.plan.builder import Builder
from ranvier.plan.initial import Uniform
from ranvier.plan.operands import Features, Parameter, Value
from ranvier.plan.operations import LoadFeatures, LoadTargets, Piece, RowDots, RuleLoss, Sample
from ranvier.plan.rules import Number, Rule
from ranvier.recipe.layers.base import Inputs, TrainedLayer, one_value
from ranvier.recipe.section import Positive, Units

MAX_ROW_LABELS = 1024
_SKEW = 128  # of 256 draws
# The negatives estimate the softmax's sum, over the own label's term. This floor holds where they miss the
# large terms. A higher one would stop the learning of rare labels too soon.
_LEAST_RATIO = 0.05


class Sampled(TrainedLayer, frozen=True, kw_only=True, tag="sampled"):
    """A last layer with a vector for each label. Its outputs are `inputs @ vectors.T - log(units)`.

    A step scores only each row's own labels and `negatives` others, which the batch shares. Half of those are
    drawn roughly by Zipf's law, so the most common labels should have the lowest numbers. Prediction scores
    all labels. Under softmax-cross-entropy this is importance sampling (Bengio and Senecal, 2003), and under
    binary-cross-entropy it is noise-contrastive estimation. A row's targets are then the numbers of its
    labels, padded with -1 to the length `most_labels`. By default, `most_labels` and `units` are taken from
    the data.
    """

    units: Units | None = None
    negatives: Annotated[int, Meta(ge=1, le=2**14)] = 1024
    most_labels: Annotated[int, Meta(ge=1, le=MAX_ROW_LABELS)] | None = None
    initial_range: Positive = 0.01

    def lower(self, builder: Builder, name: str, inputs: Inputs) -> Value:
        if self.units is None:
            raise InputError("`units` is missing, and there is no data to take it from")
        value, stored, offset = one_value(inputs), f"{name}.vectors", math.log(self.units)
        if builder.training:
            table = Parameter(stored, (self.units, value.width), Uniform(self.initial_range))
            return SampledOutputs(self.units, inputs=value, table=self._declare(builder, table), layer=self)
        weights = Parameter(f"{name}.weights", (value.width, self.units), Uniform(0), transpose_of=stored)
        return builder.map(lambda z: z - offset, builder.matmul(value, self._declare(builder, weights)))


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledOutputs(Value):
    """Stands for outputs that a step does not compute."""

    inputs: Value
    table: Parameter
    layer: Sampled

    def lower_loss(self, builder: Builder, *, has_several_labels: bool) -> tuple[Value, Value]:
        """A value whose mean is the batch's loss, and its gradient."""
        count, negatives = (self.layer.most_labels or 1) if has_several_labels else 1, self.layer.negatives
        builder.add(LoadTargets(labels := Value(count)))
        builder.add(draw := Sample(Value(negatives), None, self.width, builder.random_key(), _SKEW, True))
        present = builder.map(lambda label: np.maximum(label, 0), labels)
        candidates = builder.concat(draw.out, present)
        builder.add(LoadFeatures(rows := Features(self.width, 1, count + negatives), indices=candidates))
        builder.add(RowDots(dots := Value(candidates.width), self.inputs, rows, self.table))
        builder.tables[self.table] = dots

        # A label's score is lowered by the logarithm of how often a batch is expected to draw it.
        def count_draws(label: Number) -> Number:
            return negatives * draw.measure_chance(label)

        def correct(dot: Number, label: Number) -> Number:
            return dot - np.log(count_draws(label) * self.width)

        others, own = builder.concat(Piece(dots, 0, negatives)), builder.concat(Piece(dots, negatives, count))
        others = builder.map(correct, others, draw.out)
        if has_several_labels:
            given = builder.map(correct, own, present), builder.map(count_draws, present), labels
            terms = builder.map(_judge_own_label, *given), builder.map(_softplus, others)
            losses = builder.map(operator.add, *map(builder.reduce, terms))
        else:
            own = builder.broadcast(builder.map(lambda dot: dot - math.log(self.width), own), negatives)
            ratios = builder.map(lambda other, own: np.exp(np.minimum(other - own, 60)), others, own)
            losses = builder.map(lambda total: np.log1p(total * (1 / _LEAST_RATIO)), builder.reduce(ratios))
        spread, as_given = (
            builder.broadcast(losses, count),
            Rule(lambda loss, _: (loss / count, 1 / count), 2),
        )
        builder.add(RuleLoss(gradient := Value(count), spread, as_given))
        return spread, gradient


def _softplus(z: Number) -> Number:
    return np.where(z > 20, z, np.log1p(np.exp(np.minimum(z, 20))))


def _judge_own_label(score: Number, draws: Number, label: Number) -> Number:
    """The label may be drawn as a negative too, and the second term takes that back on average."""
    return np.where(label >= 0, _softplus(-score) - draws * _softplus(score), 0)
