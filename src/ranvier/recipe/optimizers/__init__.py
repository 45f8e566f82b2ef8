"""Optimisers. Each gives its move as a rule; rate factors, regularisers and laziness are common to all."""

from ranvier.recipe.optimizers.classic_natural import ClassicNaturalGradient
from ranvier.recipe.optimizers.first_order import SGD, Adam, RMSProp
from ranvier.recipe.optimizers.natural import NaturalGradient
from ranvier.recipe.optimizers.sign_confidence import SignConfidence

Optimizer = SGD | Adam | RMSProp | NaturalGradient | ClassicNaturalGradient | SignConfidence
