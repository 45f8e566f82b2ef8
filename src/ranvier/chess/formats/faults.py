"""The faults that a decoder can find. Compiled code returns a number, and `CAUSES` has its message."""

CAUSES = [""]
SOUND = 0


def _fault(cause: str) -> int:
    CAUSES.append(cause)
    return len(CAUSES) - 1


def _corrupt(cause: str) -> int:
    return _fault(f"the position is corrupt: {cause}")


PIECE_COUNT = _corrupt("it does not have 2 to 32 pieces")
PIECE_CODE = _corrupt("it has an invalid piece code")
KINGS = _corrupt("it does not have exactly two kings, one of each colour")
MOVERS_KING_SQUARE = _corrupt("the king of the side to move is not on the square recorded for it")
OPPONENTS_KING_SQUARE = _corrupt("the opponent's king is not on the square recorded for it")
KING_SQUARES = _corrupt("a king is off the board, or on an occupied square")
RESULT_CODE = _corrupt("the result is not 0, 1 or 2")
SIGNED_RESULT = _corrupt("the result is not -1, 0 or 1")
MOVER_CODE = _corrupt("the side to move is not 0 or 1")
EN_PASSANT_SQUARE = _corrupt("the en passant square is not on the sixth rank of the side to move")
CASTLING_ROOK = _corrupt("a rook that may castle is not in its corner")

IMPOSSIBLE_MOVE = _fault("the game is corrupt: this move cannot be played")
SCORE_BITS = _fault("the game is corrupt: a score has more than 16 bits")
PAST_THE_CHUNK = _fault("the game is corrupt: its moves run past the end of their chunk")
UNFINISHED_GAME = _fault("the game that begins here has no end; the file is truncated or corrupt")
LONG_GAME = _fault("the game that begins here has more than 65,536 positions")

FEN_BOARD = _fault("expected a FEN, which begins with eight ranks of eight squares")
FEN_MOVER = _fault("expected w or b after the FEN's board")
FEN_FIELDS = _fault("the FEN's castling rights, en passant square or clocks cannot be read")
BARS = _fault("expected FEN | score | result, with two bars")
SCORE_TEXT = _fault("the score must be a whole number from -32768 to 32767")
RESULT_TEXT = _fault(
    "the result must be from White's point of view: 1, 0.5 or 0, or else 1-0, 1/2-1/2 or 0-1"
)
EPD_LABELS = _fault(
    'expected a FEN, optionally followed by a result such as [0.5] or by operations such as c9 "1-0";'
)
EPD_UNLIKE = _fault(
    "either every line has a result or none has, as in the first line; the same applies to scores"
)
PLAIN_KEY = _fault("expected a line that begins with fen, move, score, ply or result, or a line with only e")
PLAIN_KEYS = _fault("a record needs one line each of fen, move, score, ply and result before its e")
PLAIN_MOVE = _fault("the move must be made by the side to move, and written like e2e4 or a7a8q")
PLAIN_PLY = _fault("the ply must be a whole number from 0 to 65535")
PLAIN_RESULT = _fault("the result must be -1, 0 or 1, from the point of view of the side to move")
UNFINISHED_RECORD = _fault("the record that begins here has no closing e; the file is truncated")

ILLEGAL_MOVE = _fault("this move is not legal in its position")
AMBIGUOUS_MOVE = _fault("more than one piece can make this move")
PGN_WORD = _fault(
    "expected a move with English piece letters, a move number, a comment, a variation or a result"
)
PGN_TAG = _fault('expected a tag, written like [Result "1-0"]')
PGN_COMMENT = _fault("the comment that begins here is not closed within its game")
PGN_VARIATION = _fault("the variation that begins here is not closed within its game")
PGN_EVAL = _fault("expected a score written like [%eval -0.25] or [%eval #3]")
PGN_RESULTS = _fault("the game that begins here ends with a result that differs from its Result tag")
PGN_LONG_GAME = _fault("the game has more than 65,536 positions")
