"""Ranvier: a fast trainer for feed-forward networks with sparse or dense inputs."""

import importlib
from typing import TYPE_CHECKING, Any

from ranvier.errors import InputError, RanvierError, TrainingError

if TYPE_CHECKING:
    from ranvier.data.batching import batches
    from ranvier.data.custom import DataSource
    from ranvier.estimators import MLPClassifier, MLPRegressor
    from ranvier.recipe import (
        SGD,
        Adam,
        Add,
        BinaryCrossEntropy,
        Bucket,
        Checkpoints,
        Chess768,
        Clamp,
        ClassicNaturalGradient,
        Cluster,
        Concat,
        Constant,
        Cosine,
        CustomLayer,
        CustomLoss,
        Dense,
        DenseInput,
        Dropout,
        Embedding,
        Exponential,
        Filter,
        HalfKAv2Hm,
        HalfKP,
        Halving,
        InverseTime,
        KingBuckets,
        Linear,
        Maxout,
        MirroredHalfKP,
        Multiply,
        NaturalGradient,
        Pairwise,
        Plateau,
        Poisson,
        Ranking,
        Recipe,
        RecordField,
        Records,
        RMSProp,
        Scale,
        ScoreResult,
        SelfAdjusting,
        Sequential,
        SignConfidence,
        Slice,
        SoftmaxCrossEntropy,
        Sparse,
        SparseInput,
        SquaredError,
        StepDecay,
        StoredTensor,
        TableInput,
        Words,
        Workers,
        register,
    )
    from ranvier.records.registry import feature_function
    from ranvier.training.callbacks import Callback, Epoch, Progress
    from ranvier.training.importing import import_model
    from ranvier.training.model import Model, load
    from ranvier.training.start import train
    from ranvier.training.stepping import Trainer, Updater

__all__ = [
    "SGD",
    "Adam",
    "Add",
    "BinaryCrossEntropy",
    "Bucket",
    "Callback",
    "Checkpoints",
    "Chess768",
    "Clamp",
    "ClassicNaturalGradient",
    "Cluster",
    "Concat",
    "Constant",
    "Cosine",
    "CustomLayer",
    "CustomLoss",
    "DataSource",
    "Dense",
    "DenseInput",
    "Dropout",
    "Embedding",
    "Epoch",
    "Exponential",
    "Filter",
    "HalfKAv2Hm",
    "HalfKP",
    "Halving",
    "InputError",
    "InverseTime",
    "KingBuckets",
    "Linear",
    "MLPClassifier",
    "MLPRegressor",
    "Maxout",
    "MirroredHalfKP",
    "Model",
    "Multiply",
    "NaturalGradient",
    "Pairwise",
    "Plateau",
    "Poisson",
    "Progress",
    "RMSProp",
    "Ranking",
    "RanvierError",
    "Recipe",
    "RecordField",
    "Records",
    "Scale",
    "ScoreResult",
    "SelfAdjusting",
    "Sequential",
    "SignConfidence",
    "Slice",
    "SoftmaxCrossEntropy",
    "Sparse",
    "SparseInput",
    "SquaredError",
    "StepDecay",
    "StoredTensor",
    "TableInput",
    "Trainer",
    "TrainingError",
    "Updater",
    "Words",
    "Workers",
    "batches",
    "feature_function",
    "import_model",
    "load",
    "register",
    "train",
]

# Names are imported on first use, so that the command can catch Ctrl-C before any library loads.
# Those that are not listed here are the recipe's.
_MODULES = {
    "Callback": "training.callbacks",
    "DataSource": "data.custom",
    "Epoch": "training.callbacks",
    "MLPClassifier": "estimators",
    "MLPRegressor": "estimators",
    "Model": "training.model",
    "Progress": "training.callbacks",
    "Trainer": "training.stepping",
    "Updater": "training.stepping",
    "batches": "data.batching",
    "feature_function": "records.registry",
    "import_model": "training.importing",
    "load": "training.model",
    "train": "training.start",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'ranvier' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ranvier.{_MODULES.get(name, 'recipe')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
