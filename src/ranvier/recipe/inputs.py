"""What a network reads."""

from ranvier.recipe.table import FeatureCount, Positive, Table


class DenseInput(Table, frozen=True, kw_only=True, tag="dense"):
    """Rows of numbers, each multiplied by `scale`. Left out, `features` is taken from the data."""

    features: FeatureCount | None = None
    scale: Positive = 1.0


class SparseInput(Table, frozen=True, kw_only=True, tag="sparse"):
    """Sparse rows, binary or valued. Left out, `features` is taken from the data."""

    features: FeatureCount | None = None


class Chess768(Table, frozen=True, kw_only=True, tag="chess768"):
    """Chess positions from both sides' views, with a feature for each colour, piece and square."""


class MirroredHalfKP(Table, frozen=True, kw_only=True, tag="mirrored-halfkp"):
    """Chess positions from both sides' views, with a feature for each king square (32), piece and square."""


ChessInput = Chess768 | MirroredHalfKP
Input = DenseInput | SparseInput | ChessInput
