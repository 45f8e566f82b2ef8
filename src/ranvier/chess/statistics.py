"""The statistics of positions for `data info`. They come from counts, so memory use stays constant."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ranvier.chess.board import MAX_PIECES, MOVERS_KING, PIECES, RESULT, SCORE
from ranvier.chess.formats.positions import NO_RESULT, PLACEHOLDER_SCORE
from ranvier.plan.samples import Samples

_SCORES = np.arange(-(2**15), 2**15)
_PERCENTILES = (1, 25, 50, 75, 99)
# Mates and tablebase wins lie beyond this, and are no measure of an advantage.
_MOST_FITTED_SCORE = 10_000
_SCALES = (1, 100_000)


def position_statistics(pieces: Iterable[Samples]) -> dict[str, Any]:
    """Scores, results and squares are the mover's."""
    outcomes = np.zeros(4 * len(_SCORES), np.int64)  # the fourth result is `NO_RESULT`
    piece_counts, kings = np.zeros(MAX_PIECES + 1, np.int64), np.zeros(64, np.int64)
    for piece in pieces:
        assert isinstance(piece.inputs, np.ndarray)
        records = piece.inputs
        scores = records.view(np.int16)[:, SCORE // 2].astype(np.int64)
        np.add.at(outcomes, 4 * (scores - _SCORES[0]) + records[:, RESULT], 1)
        occupied = records[:, :PIECES].view(np.uint64)[:, 0]
        piece_counts += np.bincount(np.bitwise_count(occupied), minlength=len(piece_counts))
        kings += np.bincount(records[:, MOVERS_KING], minlength=len(kings))
    counts = outcomes.reshape(len(_SCORES), 4)
    by_score = counts[:, :NO_RESULT]
    real = _SCORES != PLACEHOLDER_SCORE
    fitted = np.abs(_SCORES) <= _MOST_FITTED_SCORE
    return {
        "samples": int(outcomes.sum()),
        "results": dict(zip(("loss", "draw", "win"), by_score.sum(axis=0).tolist(), strict=True)),
        "placeholders": int(counts[~real].sum()),
        "scores": _spread(_SCORES[real], counts[real].sum(axis=1)),
        "scale": _best_scale(_SCORES[fitted], by_score[fitted]),
        "pieces": piece_counts[1:].tolist(),
        "output_buckets": np.bincount(np.arange(MAX_PIECES - 1) // 4, piece_counts[2:]).astype(int).tolist(),
        "king_squares": kings.tolist(),
    }


def _spread(scores: np.ndarray, counts: np.ndarray) -> dict[str, float] | None:
    if not counts.any():
        return None
    mean = np.average(scores, weights=counts)
    ends = scores[np.flatnonzero(counts)[[0, -1]]].tolist()
    cuts = scores[np.searchsorted(counts.cumsum(), np.multiply(_PERCENTILES, counts.sum() / 100))].tolist()
    return {
        "mean": float(mean),
        "std": float(np.average((scores - mean) ** 2, weights=counts) ** 0.5),
        "min": ends[0],
        **{f"p{percent}": score for percent, score in zip(_PERCENTILES, cuts, strict=True)},
        "max": ends[1],
    }


def _best_scale(scores: np.ndarray, results: np.ndarray) -> float | None:
    """The scale at which sigmoid(score / scale) has the least squared error from the results, if one has."""
    scores, results = scores[results.any(axis=1)], results[results.any(axis=1)]
    low, high = _SCALES
    for _ in range(3):
        scales = np.geomspace(low, high, 65)
        expected = (0.5 + 0.5 * np.tanh(scores[:, None] / (2 * scale)) for scale in scales)
        best = int(np.argmin([(results * (each - [0, 0.5, 1]) ** 2).sum() for each in expected]))
        if scales[best] in _SCALES:
            return None
        low, high = scales[max(best - 1, 0)], scales[min(best + 1, len(scales) - 1)]
    return round(float(scales[best]), 1)
