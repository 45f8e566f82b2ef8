"""A file of positions, in any format and under any filter, as a dataset."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from ranvier.chess import games
from ranvier.chess.board import ABSENT_SCORES, RECORD_BYTES, RESULT
from ranvier.chess.formats import bulletformat
from ranvier.chess.formats.filters import Chances, has_chances, is_active, keep_positions
from ranvier.chess.formats.reader import Reader, RecordReader
from ranvier.data import Layout
from ranvier.data.dataset import BLOCK_BYTES, Blocks
from ranvier.data.game_split import GameFile, Games
from ranvier.data.passes import choose_survivors
from ranvier.data.permutation import derive_key
from ranvier.data.stored import StoredArray, digest_sample
from ranvier.errors import InputError
from ranvier.plan.samples import Samples
from ranvier.recipe import Filter

_NO_FILTER = Filter(defaults=False)
# The places and the bytes at each that rows are estimated from; the second try is for a strict filter.
_PROBES = ((8, 2**15), (16, 2**20))
# A filter may keep more of a file than it did of the probes, so room is allowed for this share at least.
_LEAST_SHARE_KEPT = 1 / 8

log = logging.getLogger("ranvier")


class PositionFile(GameFile):
    games: Games = games

    def __init__(self, reader: Reader, rules: Filter = _NO_FILTER, *, drawn: bool = False) -> None:
        """If it is `drawn`, each row has its chance to be drawn as its weight."""
        self.name, self._reader, self._rules = reader.file.name, reader, rules
        self.has_scores = reader.has_scores
        self.layout = Layout("records", RECORD_BYTES, target_columns=2, weighted=drawn, drawn=drawn)
        self._chances = Chances(rules) if drawn else None
        self.rows, self.row_bytes = reader.slots, RECORD_BYTES + 8
        self.counted = isinstance(reader, RecordReader) and not (is_active(rules) or drawn)
        if not self.counted:
            self.rows, unfiltered, self.mean_weight = self._estimate()
            self.row_bytes *= max(1, _LEAST_SHARE_KEPT * unfiltered / self.rows)

    @property
    def slots(self) -> int:
        return self._reader.slots

    def _estimate(self) -> tuple[int, float, float]:
        """The positions with and without the filter, and the mean chance of the former."""
        for places, size in _PROBES:
            length = min(size // self._reader.slot_bytes, self.slots)
            if places * length >= self.slots:
                places, length = 1, self.slots
            starts = [place * (self.slots - length) // max(places - 1, 1) for place in range(places)]
            starts = sorted({start - start % self._reader.grain for start in starts})
            seen, passed, chances = 0, 0, 0.0
            for start in starts:
                for batch, decoded in self._kept(start, start + length):
                    seen, passed = seen + decoded, passed + len(batch)
                    chances += float(self._chances(batch).sum()) if self._chances else len(batch)
            if passed:
                scale = self.slots / (len(starts) * length)
                return max(1, round(passed * scale)), seen * scale, chances / passed
        if not seen:
            raise InputError(f"{self.name} holds no {self._reader.wanted}")
        which = "its" if length == self.slots else "a sample of"
        rules = ", ".join(f"{key} = {value}" for key, value in self._rules.rules.items())
        raise InputError(
            f"{self.name}: the filter keeps none of {which} {seen:,} positions; its rules are {rules}"
        )

    def filtered(self, rules: Filter) -> "PositionFile":
        """This file with the filter applied. Call it before reading targets; prediction does not need it."""
        if not self._reader.has_results:
            raise InputError(
                f"{self.name} holds positions without results, but results are needed here; write each line "
                "as FEN | score | result, put a result such as [1.0] after its FEN, or label the positions "
                "first, with `data relabel` and no filter"
            )
        if not self.has_scores:
            log.info("%s has no scores, so the target of each position is only the game result.", self.name)
        for key in self._reader.unknown:
            if rules.rules.get(key) or (key == "max_ply" and rules.max_ply == 0):
                log.warning(
                    "%s does not record what filter.%s needs, so that rule is not applied to this file.",
                    self.name,
                    key,
                )
        usable = rules.over(self._reader.usual_filter).without(*self._reader.unknown)
        reader = self._reader.labelled(usable)
        is_same = reader is self._reader and not (rules.rules or usable.rules)
        return self if is_same else PositionFile(reader, usable, drawn=has_chances(rules))

    def blocks(self, size: float = BLOCK_BYTES) -> Blocks:
        slot_size, grain = self.size / self.slots, self._reader.grain
        # The file's own bytes are held too, and those of text outweigh their rows.
        step = int(size / max(slot_size, self._reader.slot_bytes))
        return Blocks.even(self.slots, max(step // grain, 1) * grain, slot_size)

    def positions(self, start: int, stop: int, seed: int = 0) -> Iterator[tuple[np.ndarray, int]]:
        """Batches of those that the filter keeps in one draw, and out of how many. The next overwrites it."""
        for key in ("piece_shares", "file_weights"):
            if key in self._rules.rules:
                raise InputError(f"filter.{key} is for training only; set it in the recipe")
        for number, (batch, decoded) in enumerate(self._kept(start, stop)):
            if self._chances:
                lots = derive_key(seed, self.fingerprint, start, number)
                yield batch[choose_survivors(len(batch), 0, lots, self._chances(batch))], decoded
            else:
                yield batch, decoded

    def _kept(self, start: int, stop: int) -> Iterator[tuple[np.ndarray, int]]:
        return (
            (keep_positions(batch, self._rules), len(batch)) for batch in self._reader.positions(start, stop)
        )

    def read(self, start: int, stop: int, out: Samples | None = None) -> Samples:
        if self.counted and isinstance(self._reader, bulletformat.Bulletformat):
            return self._reader.samples(start, stop, out)
        words, count = np.empty((int(1.25 * self.rows * (stop - start) / self.slots), 4), np.int64), 0
        chances = [np.empty(0, np.float32)]
        for batch, _ in self._kept(start, stop):
            if self._chances:
                chances.append(self._chances(batch))
            if count + len(batch) > len(words):
                words = np.concatenate([words[:count], np.empty((count + len(batch), 4), np.int64)])
            bulletformat.encode_with_colour(words[count:], batch)
            count += len(batch)
        records = words[:count].view(np.uint8)
        samples = bulletformat.add_labels(records)
        if samples.targets is not None and self._reader.has_results and not self.has_scores:
            # An unfinished game has no result either, and is read only where targets are not used.
            samples.targets[:, 0] = ABSENT_SCORES.take(records[:, RESULT], mode="clip")
        return replace(samples, weights=np.concatenate(chances)) if self._chances else samples

    def group_start(self, slot: int) -> int:
        return self._reader.game_start(slot)

    def place(self, row: int, *, of_target: bool = False) -> str:
        return self._reader.place(row * self._reader.slot_bytes) if self.counted else self.name

    @cached_property
    def fingerprint(self) -> str:
        file = self._reader.file
        return digest_sample(StoredArray(file, 0, (file.size,), np.dtype(np.uint8)))
