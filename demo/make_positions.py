"""Write the demo's training positions, from Stockfish playing itself.

Needs python-chess and a UCI engine (Debian's package is `stockfish`). The search is limited by nodes and
runs on one thread, so one engine version and one seed always give the same file.
"""

import argparse
import random
import shutil
import struct
import sys
from pathlib import Path

import chess
import chess.engine

OPENING_PLIES = (8, 9)  # one even and one odd, so that either colour makes the first searched move
MAX_OPENING_SCORE = 400
MAX_SCORE = 2000
MAX_PLIES = 300
DRAWN_SCORE = 10
DRAWN_PLIES = 20
MATE_SCORE = 32000

# Occupancy, piece list, score, result, the two kings' squares, three spare bytes.
RECORD = struct.Struct("<Q16shBBB3x")


def encode(board: chess.Board, score: int, winner: chess.Color | None) -> bytes:
    """One bulletformat record, which holds board, score and result as the side to move sees them."""
    view = board if board.turn == chess.WHITE else board.mirror()
    codes = 0
    for place, (_, piece) in enumerate(sorted(view.piece_map().items())):
        code = piece.piece_type - chess.PAWN + (0 if piece.color == chess.WHITE else 8)
        codes |= code << 4 * place
    result = 1 if winner is None else 2 * (winner == board.turn)
    own_king, other_king = (chess.lsb(view.pieces_mask(chess.KING, color)) for color in chess.COLORS)
    return RECORD.pack(view.occupied, codes.to_bytes(16, "little"), score, result, own_king, other_king ^ 56)


def random_opening(rng: random.Random) -> chess.Board:
    """The start position after a few random moves, with the game not yet over."""
    while True:
        board = chess.Board()
        for _ in range(rng.choice(OPENING_PLIES)):
            board.push(rng.choice(sorted(board.legal_moves, key=chess.Move.uci)))
            if board.is_game_over():
                break
        else:
            return board


def play_game(engine: chess.engine.SimpleEngine, board: chess.Board, nodes: int) -> list[bytes]:
    """Play on from `board` and return the game's quiet positions; none if the opening is lopsided."""
    game = object()  # a new identity clears the engine's hash table
    quiet: list[tuple[chess.Board, int]] = []
    first_ply, level_plies = board.ply(), 0
    winner: chess.Color | None = None
    while board.ply() < MAX_PLIES and level_plies < DRAWN_PLIES:
        if outcome := board.outcome():
            winner = outcome.winner
            break
        if board.is_repetition() or board.is_fifty_moves():
            break
        played = engine.play(board, chess.engine.Limit(nodes=nodes), game=game, info=chess.engine.INFO_SCORE)
        move, score = played.move, played.info["score"].relative.score(mate_score=MATE_SCORE)
        if move is None:
            sys.exit(f"The engine gave no move in {board.fen()}.")
        if board.ply() == first_ply and abs(score) > MAX_OPENING_SCORE:
            return []
        if abs(score) > MAX_SCORE:
            winner = board.turn if score > 0 else not board.turn
            break
        if not (board.is_check() or board.is_capture(move) or move.promotion):
            quiet.append((board.copy(stack=False), score))
        level_plies = level_plies + 1 if abs(score) <= DRAWN_SCORE else 0
        board.push(move)
    return [encode(position, score, winner) for position, score in quiet]


def main() -> None:
    """Play games until there are enough positions, then write them in the order played."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("positions.bf"))
    parser.add_argument("--engine", default=shutil.which("stockfish") or "/usr/games/stockfish")
    parser.add_argument("--positions", type=int, default=50_000)
    parser.add_argument("--nodes", type=int, default=2000, help="nodes searched for each move")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if shutil.which(args.engine) is None:
        parser.error(f"there is no program {args.engine}; install stockfish or pass --engine")

    rng = random.Random(args.seed)
    records: list[bytes] = []
    games = 0
    with chess.engine.SimpleEngine.popen_uci(args.engine) as engine:
        engine.configure({"Threads": 1, "Hash": 1})
        while len(records) < args.positions:
            if game := play_game(engine, random_opening(rng), args.nodes):
                records += game
                games += 1
                if games % 50 == 0:
                    print(f"{games} games, {len(records):,} positions", file=sys.stderr)
    args.out.write_bytes(b"".join(records[: args.positions]))
    print(f"Wrote {args.positions:,} positions from {games} games to {args.out}.", file=sys.stderr)


if __name__ == "__main__":
    main()
