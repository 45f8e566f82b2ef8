"""Chess: training-data formats and feature sets."""

from ranvier.chess.formats import FORMATS

__all__ = ["FORMATS"]
