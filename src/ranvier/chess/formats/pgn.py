"""PGN: games as text, of which the main lines are read.

A comment such as {+0.25/12 0.3s}, from cutechess or fastchess, or OpenBench's {+0.25}, has the mover's score
of the position before its move. [%eval 0.25], from Lichess, is White's score of the position after its move.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from msgspec import structs

from ranvier.chess.formats import faults, fen, san
from ranvier.chess.formats.bitboards import NO_MOVE, NO_SQUARE, play_move, wide
from ranvier.chess.formats.filters import RULES_OF_SCORES, STOCKFISH_FILTER
from ranvier.chess.formats.positions import (
    BATCH,
    MAX_GAME_POSITIONS,
    NO_RESULT,
    PLACEHOLDER_SCORE,
    board_of,
    set_board,
    set_labels,
    word,
)
from ranvier.data.stored import Bytes
from ranvier.errors import warn
from ranvier.recipe import Filter
from ranvier.system.jit import compiled, inlined

MATE_SCORE = 32_000  # less the plies to the mate, as in Stockfish

_PROBES, _PROBED_BYTES = 16, 2**17
_START = np.frombuffer(
    b"rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1" + bytes(8), np.uint8
).copy()
_EVENT, _FEN, _RESULT, _VARIANT, _TERMINATION = map(
    fen.spelt, ("Event", "FEN", "Result", "Variant", "Terminat")
)
_EVAL, _BYTE_ORDER_MARK = fen.spelt("[%eval"), fen.spelt("\ufeff")
_RESULTS = np.array([fen.spelt(each) for each in ("0-1", "1/2-1/2", "1-0", "*")])  # the last is `NO_RESULT`
# The first eight letters of tags' values.
_CHESS, _FORFEITS = (
    np.array([fen.spelt(each[:8]) for each in values.split(",")])
    for values in (
        ",?,standard,chess,normal,from position,chess960,chess 960,"
        "fischerandom,fischerrandom,fischer random,frc,dfrc",
        "time forfeit,abandoned,illegal move,stalled connection,rules infraction,unterminated",
    )
)
_SPACE, _LINE_FEED, _RETURN, _QUOTE, _SEMICOLON, _PERCENT, _DOLLAR, _BANG, _QUERY = b' \n\r";%$!?'
_OPEN_TAG, _CLOSE_TAG, _OPEN_COMMENT, _CLOSE_COMMENT, _OPEN_LINE, _CLOSE_LINE = b"[]{}()"
_PLUS, _MINUS, _POINT, _COMMA, _SLASH, _HASH, _ZERO, _MATE, _A, _Z = b"+-.,/#0MAZ"
_ENDS_A_WORD = np.isin(np.arange(256), list(b" \t\r\n\0[]{}();$."))
_IS_SPACE = np.isin(np.arange(256), list(b" \t\r\n\v\f\x1a"))


@inlined
def _is_line_end(byte: int) -> bool:
    return (byte == _LINE_FEED) | (byte == _RETURN)


@inlined
def _skip_digits(data: np.ndarray, at: int) -> int:
    """The padding ends them at the latest."""
    while 0 <= wide(data[at]) - _ZERO <= 9:
        at += 1
    return at


@inlined
def _skip_spaces(data: np.ndarray, at: int) -> int:
    while _IS_SPACE[data[at]]:
        at += 1
    return at


@inlined
def _skip_line(data: np.ndarray, at: int, end: int) -> int:
    while at < end and not _is_line_end(data[at]):
        at += 1
    return at


@inlined
def _read_tag_name(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """The spelling of its first letters and where its value begins, or 0 for that if no tag is here."""
    if data[at] != _OPEN_TAG:
        return 0, 0
    start, stop = fen.next_word(data, at + 1, min(at + 256, end))
    quote = fen.next_word(data, stop, min(at + 256, end))[0]
    if not _A <= data[start] & ~32 <= _Z or data[quote] != _QUOTE or _skip_line(data, at, quote) < quote:
        return 0, 0
    return fen.spelling(data, start, min(stop, start + 8)), quote + 1


@inlined
def _find_tag_end(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """The end of the value and the end of the tag, or zeros. Quotes in a value are often not escaped."""
    while at < end and not _is_line_end(data[at]):
        if data[at] == _QUOTE:
            bracket = _skip_spaces(data, at + 1)
            if data[bracket] == _CLOSE_TAG:
                return at, bracket + 1
        at += 1
    return 0, 0


@inlined
def _spell_value(data: np.ndarray, start: int, stop: int) -> int:
    """The first eight letters of a value, in lower case, packed into one number."""
    spelling = 0
    for at in range(min(stop - start, 8)):
        spelling |= (wide(data[start + at]) | 32) << 8 * at
    return spelling


@inlined
def _read_result(spelling: int) -> int:
    for result in range(len(_RESULTS)):
        if spelling == _RESULTS[result]:
            return result
    return -1


@inlined
def _read_number(data: np.ndarray, at: int) -> tuple[int, int, bool]:
    """Hundredths or `NO_NUMBER`, where it ends, and whether it has a point. It has no sign."""
    point = _skip_digits(data, at)
    has_point = data[point] == _POINT
    stop = _skip_digits(data, point + 1) if has_point else point
    if stop - at == has_point:
        return fen.NO_NUMBER, stop, has_point
    value = 0
    for place in range(at, point):
        value = min(10 * value + wide(data[place]) - _ZERO, 2**24)
    for place in range(point + 1, point + 4):
        value = 10 * value + (wide(data[place]) - _ZERO if place < stop else 0)
    return (value + 5) // 10, stop, has_point


@inlined
def _read_sign(data: np.ndarray, at: int) -> tuple[int, int]:
    return -1 if data[at] == _MINUS else 1, at + ((data[at] == _MINUS) | (data[at] == _PLUS))


@inlined
def _read_engine_score(data: np.ndarray, at: int) -> int:
    """Such as -0.25/12, -0.25 12/18 or -0.25, or +M5 for a mate in five plies. Depth 0 gives no score."""
    start = _skip_spaces(data, at)
    sign, at = _read_sign(data, start)
    is_signed, is_mate = at > start, data[at] == _MATE
    value, at, has_point = _read_number(data, at + is_mate)
    after = _skip_spaces(data, at)
    if data[after] == _CLOSE_COMMENT:
        is_score = is_signed or value == 0  # another number may be a time
    else:
        depth, stop, _ = _read_number(data, after + (data[at] == _SLASH))
        is_score = depth > 0 and (data[at] == _SLASH or data[stop] == _SLASH)
    if value == fen.NO_NUMBER or has_point == is_mate or not is_score:
        return PLACEHOLDER_SCORE
    return sign * (MATE_SCORE - min(value // 100, 1000) if is_mate else min(value, MATE_SCORE))


@inlined
def _read_eval(data: np.ndarray, at: int, black: int) -> int:
    """The mover's score, or `NO_NUMBER`, from White's: pawns, or # and moves to mate, and perhaps a depth."""
    at = _skip_spaces(data, at)
    is_mate = data[at] == _HASH
    sign, at = _read_sign(data, at + is_mate)
    value, at, has_point = _read_number(data, at)
    has_depth = data[at] == _COMMA
    at = _skip_spaces(data, _skip_digits(data, at + 1) if has_depth else at)
    if value == fen.NO_NUMBER or data[at] != _CLOSE_TAG or (is_mate and has_point):
        return fen.NO_NUMBER
    sign *= 1 - 2 * black
    if is_mate:
        moves = min(value // 100, 500)
        return MATE_SCORE - (2 * moves - 1) if sign > 0 and moves else 2 * moves - MATE_SCORE
    # A whole number before a depth is in centipawns.
    return sign * min(value // 100 if has_depth and not has_point else value, MATE_SCORE)


@inlined
def _read_comment(data: np.ndarray, start: int, end: int, black: int) -> tuple[int, int, int]:
    """The score of its last [%eval], where it ends or has a fault, and that fault."""
    score = wide(PLACEHOLDER_SCORE)
    for at in range(start, end):
        if data[at] == _CLOSE_COMMENT:
            return score, at + 1, faults.SOUND
        if data[at] != _OPEN_TAG:
            continue
        if word(data, at) & 2**48 - 1 == _EVAL and _IS_SPACE[data[at + 6]]:
            score = _read_eval(data, at + 6, black)
            if score == fen.NO_NUMBER:
                return score, at, faults.PGN_EVAL
        elif _is_line_end(data[at - 1]) and _read_tag_name(data, at, end)[1]:
            break  # the next game, which a read may begin with
    return score, start, faults.PGN_COMMENT


@inlined
def _skip_filling(data: np.ndarray, at: int, end: int) -> int:
    """Spaces, byte-order marks, and comments that last to a line's end."""
    while True:
        at = _skip_spaces(data, at)
        if data[at] == _SEMICOLON or (data[at] == _PERCENT and (at == 0 or _is_line_end(data[at - 1]))):
            at = _skip_line(data, at, end)
        elif word(data, at) & 2**24 - 1 == _BYTE_ORDER_MARK:
            at += 3
        else:
            return at


@inlined
def _follows_blank_line(data: np.ndarray, at: int) -> bool:
    feeds = returns = 0
    while at and _IS_SPACE[data[at - 1]]:
        at -= 1
        feeds, returns = feeds + (data[at] == _LINE_FEED), returns + (data[at] == _RETURN)
    return max(feeds, returns) > 1


@inlined
def _read_tags(position: Any, data: np.ndarray, at: int, end: int) -> tuple[int, int, int, bool, bool]:
    """Set up the first position. Returns the place, any fault, the result, `is_chess` and `is_forfeit`."""
    result, is_chess, is_forfeit, first = wide(NO_RESULT), True, False, at
    fen_start = fen_stop = wide(0)
    while data[at] == _OPEN_TAG:
        name, start = _read_tag_name(data, at, end)
        stop, after = _find_tag_end(data, start, end) if start else (0, 0)
        if not after:
            return at, faults.PGN_TAG, result, is_chess, is_forfeit
        if name == _EVENT and at > first and _follows_blank_line(data, at):
            break  # the game has nothing but tags
        if name == _FEN:
            fen_start, fen_stop = start, stop
        elif name == _RESULT and _read_result(fen.spelling(data, start, stop)) >= 0:
            result = _read_result(fen.spelling(data, start, stop))
        elif name == _VARIANT:
            is_chess = fen.is_among(_spell_value(data, start, stop), _CHESS)
        elif name == _TERMINATION:
            is_forfeit = fen.is_among(_spell_value(data, start, stop), _FORFEITS)
        at = _skip_filling(data, after, end)
    if is_chess and fen_start < fen_stop:
        fault = fen.read_fen(position, data, fen_start, fen_stop)
        if fault:
            return fen_start, fault, result, is_chess, is_forfeit
    position.ply = max(position.ply, position.black)
    return at, faults.SOUND, result, is_chess, is_forfeit


@inlined
def _read_moves(
    out: np.ndarray, data: np.ndarray, at: int, end: int, is_chess: bool
) -> tuple[int, int, int, int]:
    """From `out[0]` on. Returns how many positions there are, the place, any fault, and the result or -1."""
    start = out[0]
    board, black, castling = board_of(start), wide(start.black), start.castling
    en_passant, clock, ply = wide(start.en_passant), wide(start.clock), wide(start.ply)
    score, result, count, depth, first = wide(PLACEHOLDER_SCORE), wide(-1), 0, 0, at
    while result < 0 and at < end and data[at] != _OPEN_TAG:
        byte, stop = data[at], at + 1
        if byte == _OPEN_COMMENT:
            found, stop, fault = _read_comment(data, at, end, black)
            if fault:
                return count, stop, fault, result
            if not depth and found != PLACEHOLDER_SCORE:
                score = found
            if not depth and count and out[count - 1].score == PLACEHOLDER_SCORE:
                out[count - 1].score = _read_engine_score(data, at + 1)
        elif byte == _OPEN_LINE or (byte == _CLOSE_LINE and depth):
            first = first if depth else at
            depth += 1 if byte == _OPEN_LINE else -1
        elif byte == _DOLLAR:
            stop = _skip_digits(data, stop)
        elif byte != _POINT and byte != _BANG and byte != _QUERY:
            while not _ENDS_A_WORD[data[stop]]:
                stop += 1
            is_number = byte != _ZERO and _skip_digits(data, at) == stop
            result = -1 if depth else _read_result(fen.spelling(data, at, stop))
            if is_chess and result < 0 and not (depth or is_number):
                move, fault = san.read_move(data, at, stop, board, black, castling, en_passant)
                if fault or count == MAX_GAME_POSITIONS - 1:
                    return count, at, fault or faults.PGN_LONG_GAME, result
                set_board(out[count], board, black, castling, en_passant, clock)
                set_labels(out[count], score, wide(NO_RESULT), move, ply, wide(0))
                if move == NO_MOVE:
                    en_passant, clock = wide(NO_SQUARE), clock + 1
                else:
                    board, castling, en_passant, clock = play_move(board, black, castling, clock, move)
                black, ply, count, score = 1 - black, ply + 1, count + 1, wide(PLACEHOLDER_SCORE)
        at = _skip_filling(data, stop, end)
    if depth:
        return count, first, faults.PGN_VARIATION, result
    set_board(out[count], board, black, castling, en_passant, clock)
    set_labels(out[count], score, wide(NO_RESULT), wide(NO_MOVE), ply, wide(0))
    return count + (is_chess and score != PLACEHOLDER_SCORE), at, faults.SOUND, result


@compiled
def _read_games(
    out: np.ndarray,
    data: np.ndarray,
    at: int,
    end: int,
    usual_start: np.ndarray,
    needs_result: bool,
    needs_score: bool,
    drops_forfeits: bool,
) -> tuple[int, int, int]:
    count, at = 0, _skip_filling(data, at, end)
    while count < BATCH and at < end:
        game, first = at, count
        fen.read_fen(out[first], usual_start, wide(0), len(usual_start) - 8)
        at, fault, tagged, is_chess, is_forfeit = _read_tags(out[first], data, at, end)
        if fault:
            return count, at, fault
        length, at, fault, result = _read_moves(out[first:], data, at, end, is_chess)
        if fault:
            return count, at, fault
        if tagged != NO_RESULT and length and result != tagged and result != NO_RESULT:
            return count, game, faults.UNFINISHED_GAME if result < 0 else faults.PGN_RESULTS
        result = result if tagged == NO_RESULT and result >= 0 else tagged
        if (needs_result and result == NO_RESULT) or (drops_forfeits and is_forfeit):
            continue
        for row in range(first, first + length):
            position = out[row]
            position.result = 2 - result if position.black and result != NO_RESULT else result
            position.offset = game
            out[count] = position
            count += not needs_score or position.score != PLACEHOLDER_SCORE
    return count, at, faults.SOUND


class Pgn(fen.LineReader):
    """Some places of the file tell whether it has scores. A position may lack its score or its result."""

    usual_filter = structs.replace(STOCKFISH_FILTER, drop_forfeits=True)
    ending = re.compile(rb'(?:1-0|0-1|1/2|\*)\s{0,200}[\r\n](?:\xef\xbb\xbf)?(?=\[[A-Za-z]\w*[ \t]+")')
    unit, lead, longest_unit = "game", 256, 2**22

    def __init__(self, file: Bytes) -> None:
        super().__init__(file)
        self._needs = False, False, False
        scored = next(filter(len, self._probe_scores()), None)
        self.has_scores = scored is not None
        self.unknown = () if self.has_scores else RULES_OF_SCORES
        self._seems_whites = scored is not None and _keep_their_sign(scored)

    def _probe_scores(self) -> Iterator[np.ndarray]:
        step = max(self.slots // _PROBES, _PROBED_BYTES)
        for start in range(0, self.slots, step):
            for batch in self.positions(start, min(start + _PROBED_BYTES, self.slots)):
                yield batch[batch["score"] != PLACEHOLDER_SCORE]

    def decode(self, out: np.ndarray, data: np.ndarray, at: int, end: int) -> tuple[int, int, int]:
        return _read_games(out, data, at, end, _START, *self._needs)

    def labelled(self, rules: Filter) -> Self:
        if self._seems_whites:
            warn(
                f"{self.file.name}: scores such as {{+0.25/12}} are read from the point of view of the side "
                "to move. In this file they keep their sign from one move to the next, so they may be from "
                "White's point of view. If so, do not train on them."
            )
        other = copy.copy(self)
        other._needs = True, self.has_scores, bool(rules.drop_forfeits)
        other.wanted = "positions from finished chess games" + " with scores" * self.has_scores
        return other

    def game_start(self, slot: int) -> int:
        return self._unit_start(slot)


def _keep_their_sign(positions: np.ndarray) -> bool:
    """Whether both sides of a game mostly claim the same clear advantage."""
    signs = np.sign(positions["score"]) * (np.abs(positions["score"]) > 100)
    products = (signs[1:] * signs[:-1])[
        (np.diff(positions["ply"]) == 1) & (np.diff(positions["offset"]) == 0)
    ]
    return bool((products > 0).sum() > 3 * (products < 0).sum() + 30)


READER = Pgn
