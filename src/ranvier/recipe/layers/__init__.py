"""Layers, each with its lowering to operations."""

from ranvier.recipe.layers.base import BaseLayer, TrainedLayer
from ranvier.recipe.layers.buckets import Bucket
from ranvier.recipe.layers.custom import CustomLayer
from ranvier.recipe.layers.elementwise import Clamp, Dropout, Scale
from ranvier.recipe.layers.merge import Add, Concat, Maxout, Multiply, Pairwise, Slice
from ranvier.recipe.layers.normalization import LayerNorm, SelfAdjusting
from ranvier.recipe.layers.sampled import Sampled
from ranvier.recipe.layers.weighted import Dense, Embedding, Sparse, WeightedLayer

Layer = (
    Dense
    | Sparse
    | Embedding
    | Sampled
    | SelfAdjusting
    | LayerNorm
    | Dropout
    | Scale
    | Clamp
    | Slice
    | Concat
    | Add
    | Multiply
    | Pairwise
    | Maxout
    | Bucket
    | CustomLayer
)
