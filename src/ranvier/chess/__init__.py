"""Chess: training-data formats and feature sets."""

from ranvier.chess.bulletformat import BULLETFORMAT

# For `ranvier.data.open_source`, in the order in which files are tested against them.
FORMATS = (BULLETFORMAT,)

__all__ = ["FORMATS"]
