"""A game between engines, under python-chess's rules."""

from collections import Counter

import chess

from ranvier.chess.uci import Engine

LOSS, DRAW, WIN = range(3)


class Game:
    """`result` is from White's point of view, and None until the game ends. Claimable draws end it."""

    def __init__(self, opening: chess.Board) -> None:
        self.board = opening.root()
        self.result: int | None = None
        fen = self.board.fen(shredder=opening.chess960)
        self._position = "startpos" if fen == chess.STARTING_FEN else f"fen {fen}"
        self._seen: Counter[tuple[int | None, ...]] = Counter()
        self._judge()
        for move in opening.move_stack:
            self.push(move)

    def ask(self, engine: Engine) -> tuple[chess.Move, int | None]:
        """The engine's move, which is legal, and its score."""
        word, score = engine.search(self._position)
        try:
            move = self.board.parse_uci(word)
        except ValueError:
            move = chess.Move.null()
        if not move:
            raise engine.fail(f"it played the illegal move {word[:20]!r} in {self.board.fen()}")
        return move, score

    def push(self, move: chess.Move) -> None:
        self._position += f" {move.uci()}" if self.board.move_stack else f" moves {move.uci()}"
        self.board.push(move)
        self._judge()

    def _judge(self) -> None:
        """As `Board.outcome` does, which would replay moves to find a repetition."""
        board = self.board
        en_passant = board.ep_square if board.has_legal_en_passant() else None
        pieces = board.pawns, board.knights, board.bishops, board.rooks, board.queens, board.kings
        key = (*pieces, board.occupied_co[chess.WHITE], board.turn, board.castling_rights, en_passant)
        self._seen[key] += 1
        if not any(board.generate_legal_moves()):
            self.result = DRAW if not board.is_check() else LOSS if board.turn else WIN
        elif self._seen[key] >= 3 or board.halfmove_clock >= 100:
            self.result = DRAW
        else:
            self.result = DRAW if not board.pawns and board.is_insufficient_material() else None
