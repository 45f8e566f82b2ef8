"""The rules of a filter that concern all files together: their weights, and the shares of piece counts.

Both only change the rows' weights. Validation uses those as they are, and training draws rows by them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from ranvier.chess.board import MAX_PIECES, PIECES
from ranvier.data import Dataset
from ranvier.data.composite import chain_datasets
from ranvier.data.dataset import DerivedDataset
from ranvier.data.game_split import probe_samples
from ranvier.errors import InputError
from ranvier.plan.samples import Samples
from ranvier.recipe import Filter

_COUNTS = MAX_PIECES + 1
_USUAL_MIN_KEEP = 0.025
# Saved runs depend on this number, for it decides which shares are observed.
_PROBED_BLOCKS = 32


def tabulate_curve(points: Sequence[tuple[int, float]] | None, length: int) -> np.ndarray:
    """A curve's values at 0, 1, 2 and so on. Without `points`, every value is 1."""
    return np.interp(np.arange(length), *np.array(points or [(0, 1)], np.float64).T)


def find_file_weights(dataset: Dataset, rules: Filter) -> dict[str, float]:
    """The weight of each file, by its name. It is empty if the rules have no file weights."""
    given, names = rules.file_weights, [part.name for part in dataset.parts]
    if given is None:
        return {}
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"{twice} is given twice; give it once, and raise its weight in filter.file_weights")
    if not isinstance(given, Mapping):
        if len(given) != len(names):
            raise InputError(
                f"filter.file_weights has {len(given)} weight(s) for {len(names)} file(s); give one for each "
                'file in the same order, or name the files, as in {"new*.binpack" = 2}'
            )
        return dict(zip(names, given, strict=True))
    weights: dict[str, float] = {}
    for pattern, weight in given.items():
        matches = [name for name in names if _matches(name, pattern)]
        if not matches:
            raise InputError(f"filter.file_weights: {pattern!r} matches no file of {dataset.name}")
        if twice := next((name for name in matches if name in weights), None):
            raise InputError(f"filter.file_weights: {twice} matches {pattern!r} and also another pattern")
        weights |= dict.fromkeys(matches, weight)
    return dict.fromkeys(names, 1.0) | weights


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or (bool(PurePath(pattern).parts) and PurePath(name).match(pattern))


def weigh_positions(dataset: Dataset, rules: Filter, file_weights: Mapping[str, float]) -> Dataset:
    """Each row's weight becomes the number of times that it is expected in a pass."""
    if not (file_weights or rules.piece_shares):
        return dataset
    if dataset.layout.weighted and not dataset.layout.drawn:
        raise InputError(
            f"{dataset.name} already has sample weights, so filter.file_weights and piece_shares cannot be "
            "used"
        )
    parts = [_Weighted(part, file_weights.get(part.name, 1)) for part in dataset.parts]
    if rules.piece_shares:
        observed = [_observe_piece_counts(part, max(2, _PROBED_BLOCKS // len(parts))) for part in parts]
        keep = _choose_chances(np.sum(observed, axis=0), rules, dataset.name)
        parts = [
            _Weighted(part, keep, math.fsum(counts * keep) / (math.fsum(counts) or 1))
            for part, counts in zip(parts, observed, strict=True)
        ]
    return chain_datasets(parts)


def repeat_files(dataset: Dataset, file_weights: Mapping[str, float]) -> Dataset:
    """No weight is above 1 afterwards: a pass reads a file of weight 2.5 three times, and draws 5 in 6."""
    if not file_weights:
        return dataset
    repeats = [(part, math.ceil(file_weights[part.name])) for part in dataset.parts]
    return chain_datasets([each for part, count in repeats for each in [_Weighted(part, 1 / count)] * count])


def _count_pieces(samples: Samples) -> np.ndarray:
    return np.bitwise_count(np.asarray(samples.inputs)[:, :PIECES].view(np.uint64)[:, 0])


def _observe_piece_counts(file: Dataset, blocks: int) -> np.ndarray:
    """How many rows with each count a pass would draw, from fixed places."""
    samples = probe_samples(file, blocks)
    return np.bincount(_count_pieces(samples), samples.weights, _COUNTS) * (file.rows / max(len(samples), 1))


def _choose_chances(observed: np.ndarray, rules: Filter, name: str) -> np.ndarray:
    """The highest chances that give the wanted shares, unless some would fall below the allowed minimum."""
    wanted = tabulate_curve(rules.piece_shares, _COUNTS)
    if not (usable := (wanted > 0) & (observed > 0)).any():
        raise InputError(f"filter.piece_shares gives a share of 0 to every piece count in {name}")
    ratios = wanted[usable] / observed[usable]
    scale = max(1 / ratios.max(), (rules.piece_shares_min_keep or _USUAL_MIN_KEEP) / ratios.min())
    chances = (wanted > 0).astype(np.float64)
    chances[usable] = np.minimum(scale * ratios, 1)
    return chances


class _Weighted(DerivedDataset):
    """Weights are multiplied by a factor, or by one for each piece count, whose mean is then given."""

    def __init__(self, inner: Dataset, factors: float | np.ndarray, mean: float | None = None) -> None:
        super().__init__(inner)
        self.layout = replace(inner.layout, weighted=True, drawn=True)
        self.mean_weight *= float(factors) if mean is None else mean
        self._factors = np.asarray(factors, np.float32)

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        samples = self.inner.read(start, stop)
        weights = np.ones(len(samples), np.float32) if samples.weights is None else samples.weights
        factors = self._factors[_count_pieces(samples)] if self._factors.ndim else self._factors
        return replace(samples, weights=weights * factors)
