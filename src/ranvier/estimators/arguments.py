"""The arguments that both estimators share, and what they mean as a recipe and as hardware."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, get_args

import numpy as np
from sklearn import neural_network
from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import Interval, StrOptions

from ranvier.backends.engine import MAX_THREADS, Hardware
from ranvier.errors import InputError
from ranvier.plan.operations import Precision
from ranvier.recipe import (
    SGD,
    Adam,
    Dense,
    DenseInput,
    Dropout,
    NaturalGradient,
    Recipe,
    RMSProp,
    SignConfidence,
    Sparse,
    SparseInput,
)
from ranvier.recipe.activations import Activation
from ranvier.recipe.layers import Layer
from ranvier.recipe.losses import Loss
from ranvier.recipe.recipe import Optimizer
from ranvier.recipe.schedules import hyperparameter
from ranvier.recipe.section import MAX_UNITS
from ranvier.system.resources import available_cores

ACTIVATIONS: dict[str, Activation] = {
    "identity": "identity",
    "logistic": "sigmoid",
    "tanh": "tanh",
    "relu": "relu",
}
_DRAWS_AT_ONCE = 2**14  # they come as float64, which should not leave the cache


class _Adam(Adam, frozen=True, kw_only=True):
    """scikit-learn adds epsilon to the root of the uncorrected square."""

    def _method(self) -> Any:
        method = super()._method()
        rate, _, *shares = method.settings
        return replace(method, settings=[rate, hyperparameter(self.epsilon), *shares])


def _read_momentum(given: "Arguments") -> dict[str, Any]:
    return {
        "momentum": min(given.momentum, 1 - 1e-12),  # scikit-learn allows 1, and a saved recipe does not
        "nesterov": bool(given.nesterovs_momentum and given.momentum),
    }


# The solvers that take a step for each batch. `common` holds the keys that every optimiser has.
# A `rate_factor` makes scikit-learn's one default of `learning_rate_init` suit the solver.
STOCHASTIC_SOLVERS: dict[str, Callable[..., Optimizer]] = {
    "sgd": lambda given, **common: SGD(**_read_momentum(given), **common),
    "adam": lambda given, **common: _Adam(
        beta1=given.beta_1, beta2=given.beta_2, epsilon=given.epsilon, **common
    ),
    "rmsprop": lambda given, **common: RMSProp(
        rate_factor=0.3, epsilon=given.epsilon, **_read_momentum(given), **common
    ),
    # Its steps grow with the targets' scale, so without the limit unscaled targets make it diverge.
    "natural": lambda given, **common: NaturalGradient(
        rate_factor=100, clip_gradients=0.3, **_read_momentum(given), **common
    ),
    "sign-confidence": lambda given, **common: SignConfidence(**common),
}


@dataclass(kw_only=True, eq=False, repr=False)
class Arguments(BaseEstimator):
    """Subclasses declare the positional arguments again, in scikit-learn's order."""

    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: int | Literal["auto"] = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: int | np.random.RandomState | None = None
    tol: float = 1e-4
    verbose: bool = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    dropout: float = 0.0
    sparse_updates: Literal["lazy", "dense"] = "lazy"
    n_jobs: int | None = None
    device: str = "cpu"
    precision: Precision = "float32"
    compensate_momentum: bool = True

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **neural_network.MLPClassifier._parameter_constraints,
        "solver": [StrOptions({"lbfgs", *STOCHASTIC_SOLVERS})],
        "dropout": [Interval(Real, 0, 1, closed="left")],
        "sparse_updates": [StrOptions({"lazy", "dense"})],
        "n_jobs": [
            None,
            Interval(Integral, None, -1, closed="right"),
            Interval(Integral, 1, MAX_THREADS, closed="both"),
        ],
        "device": [StrOptions({"cpu", "cuda"})],
        "compensate_momentum": ["boolean"],
        "precision": [StrOptions(set(get_args(Precision)))],
    }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release did not compensate, and its pickles continue to train as they did."""
        super().__setstate__({"compensate_momentum": False} | state)

    def _check_hidden_units(self) -> list[int]:
        given = self.hidden_layer_sizes
        sizes = list(given) if np.iterable(given) else [given]
        if not all(isinstance(size, Integral) and 0 < int(size) <= MAX_UNITS for size in sizes):
            raise InputError(
                f"hidden_layer_sizes must be > 0, and must be whole numbers of at most {MAX_UNITS}; got "
                f"{sizes}"
            )
        return [int(size) for size in sizes]

    def _draw_weights(
        self, widths: Sequence[int], dtype: np.dtype, rng: np.random.RandomState
    ) -> list[np.ndarray]:
        """Glorot weights and biases, drawn in scikit-learn's order so that a seed gives the same values."""
        tensors = []
        for inputs, units in pairwise(widths):
            limit = np.sqrt((2 if self.activation == "logistic" else 6) / (inputs + units))
            for shape in (inputs, units), (units,):
                tensors.append(tensor := np.empty(shape, dtype))
                for piece in np.array_split(tensor.ravel(), 1 + tensor.size // _DRAWS_AT_ONCE):
                    piece[:] = rng.uniform(-limit, limit, len(piece))
        return tensors

    def _build_layers(self, widths: Sequence[int], sparse: bool) -> tuple[Layer, ...]:
        """The layers with weights are `layer0`, `layer1` and so on, whatever the dropout between them."""
        layers: list[Layer] = []
        for position, units in enumerate(widths[1:]):
            if position and self.dropout:
                layers.append(Dropout(name=f"dropout{position}", rate=self.dropout))
            activation = ACTIVATIONS[self.activation] if position < len(widths) - 2 else "identity"
            kind = Sparse if sparse and not position else Dense
            layers.append(kind(name=f"layer{position}", units=units, activation=activation))
        return tuple(layers)

    def _build_recipe(self, widths: Sequence[int], loss: Loss, sparse: bool) -> Recipe:
        # No recipe can name L-BFGS, so one that is trained further from its model file uses Adam.
        optimizer = STOCHASTIC_SOLVERS.get(self.solver, STOCHASTIC_SOLVERS["adam"])(
            self,
            learning_rate=self.learning_rate_init,
            l2_penalty=self.alpha,
            sparse_updates=self.sparse_updates,
        )
        return Recipe(
            input=(SparseInput if sparse else DenseInput)(features=widths[0]),
            layers=self._build_layers(widths, sparse),
            loss=loss,
            optimizer=optimizer,
            batch_size=200 if self.batch_size == "auto" else int(self.batch_size),
            epochs=self.max_iter,
            shuffle=self.shuffle,
            compensate_momentum=bool(self.compensate_momentum),
            # A line search needs every digit.
            precision="float32" if self.solver == "lbfgs" else self.precision,
        )

    def _choose_hardware(self) -> Hardware:
        return choose_hardware(self.device, self.n_jobs)


def choose_hardware(device: str, n_jobs: int | None) -> Hardware:
    if n_jobs is None:
        # joblib sets this in its worker processes, so that together they ask for each core once.
        limit = os.environ.get("OMP_NUM_THREADS", "")
        threads = min(int(limit), available_cores()) if limit.isdecimal() else available_cores()
    else:
        threads = n_jobs if n_jobs > 0 else available_cores() + 1 + n_jobs
    return Hardware(device, max(int(threads), 1))
