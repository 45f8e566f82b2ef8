"""Recipes: networks and their training as frozen values, and their lowering to a plan."""

from ranvier.recipe.file_layout import StoredTensor
from ranvier.recipe.filters import Filter
from ranvier.recipe.inputs import (
    Chess768,
    DenseInput,
    HalfKAv2Hm,
    HalfKP,
    KingBuckets,
    MirroredHalfKP,
    RecordField,
    Records,
    SparseInput,
    TableInput,
    Words,
)
from ranvier.recipe.layers import (
    Add,
    Bucket,
    Concat,
    Dense,
    Dropout,
    Embedding,
    Multiply,
    Pairwise,
    Scale,
    Slice,
    Sparse,
)
from ranvier.recipe.losses import (
    BinaryCrossEntropy,
    Poisson,
    Ranking,
    ScoreResult,
    SoftmaxCrossEntropy,
    SquaredError,
)
from ranvier.recipe.optimizers import SGD, Adam
from ranvier.recipe.recipe import Checkpoints, Recipe
from ranvier.recipe.schedules import Constant, Cosine, Exponential, Linear, StepDecay

__all__ = [
    "SGD",
    "Adam",
    "Add",
    "BinaryCrossEntropy",
    "Bucket",
    "Checkpoints",
    "Chess768",
    "Concat",
    "Constant",
    "Cosine",
    "Dense",
    "DenseInput",
    "Dropout",
    "Embedding",
    "Exponential",
    "Filter",
    "HalfKAv2Hm",
    "HalfKP",
    "KingBuckets",
    "Linear",
    "MirroredHalfKP",
    "Multiply",
    "Pairwise",
    "Poisson",
    "Ranking",
    "Recipe",
    "RecordField",
    "Records",
    "Scale",
    "ScoreResult",
    "Slice",
    "SoftmaxCrossEntropy",
    "Sparse",
    "SparseInput",
    "SquaredError",
    "StepDecay",
    "StoredTensor",
    "TableInput",
    "Words",
]
