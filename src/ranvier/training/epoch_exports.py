"""The export of each kept model, which `checkpoints.export` asks for."""

import logging
import tempfile
from pathlib import Path

import numpy as np

from ranvier.data import Data
from ranvier.errors import RanvierError, quietly, warn
from ranvier.export import find_export_format
from ranvier.models.model import Model, model_error_context, read_model
from ranvier.models.run_folder import RunFolder
from ranvier.recipe import text
from ranvier.recipe.inputs import ChessInput
from ranvier.training.run import ActiveRun

# By the first word of a format's name.
_SUFFIXES = {"stockfish": "nnue", "ethereal": "nn", "onnx": "onnx", "word2vec": "vec"}

log = logging.getLogger("ranvier")


class EpochExports:
    """`data` is the run's training data. Chess needs it only to permute, since it has built-in positions."""

    def __init__(self, run: ActiveRun, folder: RunFolder, data: Data) -> None:
        settings = run.recipe.checkpoints
        assert settings.export
        self._run, self._folder = run, folder
        self._format, self._changes = settings.export, settings.export_settings or {}
        with model_error_context("recipe: checkpoints.export"):
            kind = find_export_format(self._format).settings
        own = text.convert(self._changes, kind, "recipe", "checkpoints.export_settings")
        is_needless = isinstance(run.recipe.input, ChessInput) and not getattr(own, "permute", False)
        self._data = None if is_needless else data

    def rehearse(self) -> None:
        """Try the export now, so that a format that cannot hold the network fails before training starts."""
        run = self._run
        if run.state.samples or run.strategy.of_models.ranks.size > 1:
            return  # a run that has begun goes on, and no rank has the whole of a split model
        # With zeros nothing overflows or is lost by rounding, so only the network's shape can be refused.
        zeros = run.build_model(
            {each.name: np.zeros(each.shape, np.float32) for each in run.learner.plan.model_parameters}
        )
        with (
            tempfile.TemporaryDirectory() as folder,
            model_error_context("recipe: checkpoints.export"),
            quietly(),
        ):
            self._export(zeros, Path(folder, "network"))

    def write(self, epoch: int) -> None:
        """Export the epoch's saved model. A failure is only a warning, and the run continues."""
        suffix = _SUFFIXES.get(self._format.partition("-")[0], "bin")
        source, path = self._folder.locate_export(epoch, suffix)
        try:
            path.parent.mkdir(exist_ok=True)
            self._export(read_model(source, self._run.hardware)[0], path)
        except Exception as error:
            cause = str(error) if isinstance(error, RanvierError | OSError) else repr(error)
            warn(f"{path} was not written: {cause}. The run continues, and the model is in {source}.")

    def _export(self, model: Model, path: Path) -> None:
        report = model.export(path, self._format, data=self._data, changes=self._changes, overwrite=True)
        log.info("Wrote %s, which differs from its model by %.3g on average.", path, report.mean_difference)
