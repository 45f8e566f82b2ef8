"""Recipes: networks and their training as frozen values, and their lowering to a plan."""

from ranvier.recipe.cluster import Cluster
from ranvier.recipe.file_layout import FoldedLayer, StoredConstant, StoredTensor
from ranvier.recipe.filters import Filter
from ranvier.recipe.historical.classic_natural import ClassicNaturalGradient
from ranvier.recipe.historical.sign_confidence import SignConfidence
from ranvier.recipe.historical.workers import Workers
from ranvier.recipe.inputs import (
    Chess768,
    DenseInput,
    HalfKAv2Hm,
    HalfKP,
    KingBuckets,
    MirroredHalfKP,
    RecordField,
    RecordsInput,
    SparseInput,
    TableInput,
    WordsInput,
)
from ranvier.recipe.layers import (
    Add,
    Bucket,
    Clamp,
    Concat,
    CustomLayer,
    Dense,
    Dropout,
    Embedding,
    LayerNorm,
    Maxout,
    Multiply,
    Pairwise,
    Sampled,
    Scale,
    SelfAdjusting,
    Slice,
    Sparse,
)
from ranvier.recipe.losses import (
    AbsoluteError,
    BinaryCrossEntropy,
    CustomLoss,
    Poisson,
    Quantile,
    Ranking,
    ScoreResult,
    SoftmaxCrossEntropy,
    SquaredError,
    WinDrawLoss,
)
from ranvier.recipe.optimizers.first_order import SGD, Adam, RMSProp
from ranvier.recipe.optimizers.natural import NaturalGradient
from ranvier.recipe.recipe import Checkpoints, Recipe
from ranvier.recipe.registry import register
from ranvier.recipe.schedules import (
    ConstantSchedule,
    CosineSchedule,
    ExponentialSchedule,
    HalvingSchedule,
    InverseTimeSchedule,
    LinearSchedule,
    PlateauSchedule,
    SequenceSchedule,
    StepSchedule,
)
