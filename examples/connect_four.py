"""A network for Connect Four: a feature function, and a program that makes data for it.

    python examples/connect_four.py games.bin
    ranvier train games.bin --recipe examples/connect_four.toml --plugin examples/connect_four.py

A record is 43 bytes. There is one for each cell, column by column from the bottom: 0 for empty, 1 for a disc
of the side to move and 2 for the opponent's. The last is the mover's result: loss 0, draw 1 or win 2.
"""

import random
import sys
from pathlib import Path

import ranvier

COLUMNS, ROWS = 7, 6
CELLS = COLUMNS * ROWS


@ranvier.feature_function
def discs(record, indices):
    """A feature for each owner and cell, from the mover's view and from the opponent's."""
    count = 0
    for cell in range(CELLS):
        if record[cell]:
            owner = record[cell] - 1
            indices[count, 0] = CELLS * owner + cell
            indices[count, 1] = CELLS * (1 - owner) + cell
            count += 1
    return count


LINES = [
    [(column + across * step) * ROWS + row + up * step for step in range(4)]
    for across, up in [(0, 1), (1, 0), (1, 1), (1, -1)]
    for column in range(COLUMNS - 3 * across)
    for row in range(ROWS)
    if 0 <= row + 3 * up < ROWS
]
LINES_THROUGH = [[line for line in LINES if cell in line] for cell in range(CELLS)]


def random_game(rng: random.Random) -> bytes:
    """The records of a game in which each side wins if it can, and otherwise moves at random."""
    board, boards, result = bytearray(CELLS), [], 1
    while result == 1 and 0 in board:
        boards.append(bytes(board))
        tops = [board.find(0, bottom, bottom + ROWS) for bottom in range(0, CELLS, ROWS)]
        moves = [cell for cell in tops if cell >= 0]
        if any(sum(board[at] == 1 for at in line) == 3 for cell in moves for line in LINES_THROUGH[cell]):
            result = 2
        board[rng.choice(moves)] = 1
        board = board.translate(bytes.maketrans(b"\1\2", b"\2\1"))
    results = [result, 2 - result]
    return b"".join(each + bytes([results[back % 2]]) for back, each in enumerate(reversed(boards)))


if __name__ == "__main__":
    rng, games = random.Random(0), int(sys.argv[2]) if len(sys.argv) > 2 else 5000
    Path(sys.argv[1]).write_bytes(b"".join(random_game(rng) for _ in range(games)))
