"""Ranvier: a fast trainer for feed-forward networks with sparse or dense inputs."""

import importlib
from typing import TYPE_CHECKING, Any

from ranvier.errors import InputError, RanvierError, TrainingError

if TYPE_CHECKING:
    from ranvier import chess as chess
    from ranvier import cluster as cluster
    from ranvier.data.custom import DataSource
    from ranvier.estimators import MLPClassifier, MLPRegressor, TabularClassifier, TabularRegressor
    from ranvier.models.engine_import import import_model
    from ranvier.models.epoch import Epoch
    from ranvier.models.model import Model, load
    from ranvier.readers.batches import batches
    from ranvier.recipe import *
    from ranvier.recipe.registry import feature_function
    from ranvier.training.callbacks import Callback, Progress
    from ranvier.training.start import train
    from ranvier.training.trainer import Trainer, Updater

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "AbsoluteError",
    "Adam",
    "Add",
    "BinaryCrossEntropy",
    "Bucket",
    "Callback",
    "Checkpoints",
    "Clamp",
    "ClassicNaturalGradient",
    "Cluster",
    "Concat",
    "ConstantSchedule",
    "CosineSchedule",
    "CustomLayer",
    "CustomLoss",
    "DataSource",
    "Dense",
    "DenseInput",
    "Dropout",
    "Embedding",
    "Epoch",
    "ExponentialSchedule",
    "Filter",
    "FoldedLayer",
    "HalvingSchedule",
    "InputError",
    "InverseTimeSchedule",
    "LayerNorm",
    "LinearSchedule",
    "MLPClassifier",
    "MLPRegressor",
    "Maxout",
    "Model",
    "Multiply",
    "NaturalGradient",
    "Pairwise",
    "PlateauSchedule",
    "Poisson",
    "Progress",
    "Quantile",
    "RMSProp",
    "Ranking",
    "RanvierError",
    "Recipe",
    "RecordField",
    "RecordsInput",
    "Sampled",
    "Scale",
    "ScoreResult",
    "SelfAdjusting",
    "SequenceSchedule",
    "SignConfidence",
    "Slice",
    "SoftmaxCrossEntropy",
    "Sparse",
    "SparseInput",
    "SquaredError",
    "StepSchedule",
    "StoredConstant",
    "StoredTensor",
    "TableInput",
    "TabularClassifier",
    "TabularRegressor",
    "Trainer",
    "TrainingError",
    "Updater",
    "WinDrawLoss",
    "WordsInput",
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
    "Epoch": "models.epoch",
    "MLPClassifier": "estimators",
    "MLPRegressor": "estimators",
    "Model": "models.model",
    "Progress": "training.callbacks",
    "TabularClassifier": "estimators",
    "TabularRegressor": "estimators",
    "Trainer": "training.trainer",
    "Updater": "training.trainer",
    "batches": "readers.batches",
    "feature_function": "recipe.registry",
    "import_model": "models.engine_import",
    "load": "models.model",
    "train": "training.start",
}


def __getattr__(name: str) -> Any:
    if name in ("chess", "cluster"):
        return importlib.import_module(f"ranvier.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'ranvier' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ranvier.{_MODULES.get(name, 'recipe')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__", "chess", "cluster"]
