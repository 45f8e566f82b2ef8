"""A UCI engine that takes the most valuable piece, scores the material, and can be given faults."""

import os
import signal
import sys
import time
import zlib
from pathlib import Path

import chess

WORTH = [0, 100, 300, 300, 500, 900, 0]
OPTIONS = {"Fault": "string default none", "Game": "spin default 1 min 1 max 99", "Log": "string default"}


def set_up(words, chess960):
    fields, moves = words[1 : (at := [*words, "moves"].index("moves"))], words[at + 1 :]
    board = chess.Board(" ".join(fields) or chess.STARTING_FEN, chess960=chess960)
    assert board.is_valid()
    for move in map(chess.Move.from_uci, moves):
        # A king castles by taking its rook in Chess960, and only there.
        assert (board.color_at(move.to_square) == board.turn) == (chess960 and board.is_castling(move))
        board.push(move)
    return board


def search(board, fault):
    def liking(move):
        is_rare = board.is_castling(move) or board.is_en_passant(move)
        gain = 1000 * is_rare + WORTH[board.piece_type_at(move.to_square) or 0]
        return gain * (fault != "weak"), zlib.crc32(f"{move}{board.ply()}".encode())

    if fault == "crash":
        print("info string out of cheese")
        sys.exit(3)
    if fault in ("hang", "chatter"):
        Path("hanging").touch()
    if fault.startswith("SIG"):
        os.kill(int(os.environ["COMMAND_PROCESS"]), getattr(signal, fault))
    if fault.startswith(("SIG", "hang")):
        time.sleep(600)
    while fault == "chatter":
        print("info depth 1 score cp 0", flush=True)
        time.sleep(0.01)
    score = sum(
        worth * (len(board.pieces(kind, board.turn)) - len(board.pieces(kind, not board.turn)))
        for kind, worth in enumerate(WORTH[1:], 1)
    )
    if fault != "silent" and (fault != "gaps" or board.ply() % 3):
        print("info depth 1 multipv 1 score cp", score + 900 * (fault == "lopsided"), "nodes 1", end="\r\n")
    if fault == "gaps":
        print("info depth 2 score cp 777", ["upperbound", "lowerbound"][board.turn])
        print("info depth 2 multipv 12 score cp 778", "info string score cp 779", sep="\n")
    illegal = {"illegal": "a1a1", "null": "0000", "none-left": "(none)"}
    print("bestmove", illegal.get(fault) or max(board.legal_moves, key=liking))


def main():
    settings, games = {"Fault": "none", "Game": "1"}, 0
    for word, *rest in map(str.split, sys.stdin):
        if word == "uci":
            for name, kind in (
                OPTIONS | dict.fromkeys(["Ponder", "UCI_Chess960"], "check default false")
            ).items():
                print("option name", name, "type", kind)
            print("uciok")
        elif word == "isready":
            print("readyok")
        elif word == "setoption":
            settings[rest[1]] = rest[-1]
        elif word == "ucinewgame":
            games, is_new = games + 1, True
        elif word == "position":
            board = set_up(rest, settings.get("UCI_Chess960") == "true")
        elif word == "go":
            if "Log" in settings and is_new:
                with Path(settings["Log"]).open("a") as log:
                    print(board.fen(), file=log)
            search(board, settings["Fault"] if games >= int(settings["Game"]) else "none")
            is_new = False
        sys.stdout.flush()


Path(sys.argv[1], str(os.getpid())).touch()
main()
