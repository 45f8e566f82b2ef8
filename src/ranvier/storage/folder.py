"""A run's folder: its lock, its history, and its checkpoints."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path

import filelock
import msgspec

from ranvier.cluster.tensors import Tensor
from ranvier.errors import InputError, TrainingError
from ranvier.files import replacing, writing
from ranvier.fitted import Fitted
from ranvier.recipe import Recipe, text
from ranvier.storage import tensor_file
from ranvier.storage.checkpoint import Checkpoint
from ranvier.storage.epoch import Epoch
from ranvier.storage.tensor_file import DamagedFileError

MODEL_FILE = "model.safetensors"
_CHECKPOINT_NAME = re.compile(r"step-\d{12}\.safetensors")
_MODEL_NAME = re.compile(r"epoch-\d{4,}\.safetensors")

log = logging.getLogger("ranvier")


class RunFolder:
    def __init__(self, path: Path, *, resume: bool, overwrite: bool) -> None:
        self.path = path
        self.model_path = path / MODEL_FILE
        self._recipe_path = path / "recipe.toml"
        self._history_path = path / "history.jsonl"
        self._checkpoint_folder = path / "checkpoints"
        self._model_folder = path / "models"
        self._lock_path = path / ".lock"
        self._lock = filelock.FileLock(self._lock_path, timeout=0)
        self._resume, self._overwrite = resume, overwrite
        self._damaged: list[Path] = []

    def claim_if_present(self, lazily: bool, init: Path | None) -> Checkpoint | None:
        """Lock a folder that exists, and give the checkpoint to resume. `begin` makes one that does not."""
        if init and init.resolve() in [path.resolve() for path in (self.path, *self._own_files())]:
            # Until the new run's first checkpoint there would be no model at all.
            raise InputError(
                f"--init {init} is of the run in {self.path}, which a new run there would delete; "
                "choose another --out"
            )
        if not self.path.exists():
            parent = next(each for each in self.path.absolute().parents if each.exists())
            if not (parent.is_dir() and os.access(parent, os.W_OK)):
                raise InputError(f"{self.path}: cannot be the run's folder: {parent} is no writable folder")
            # Whatever appears here before `begin` is another process's run.
            self._resume = self._overwrite = False
            return None
        self._claim()
        return self._newest_whole_checkpoint(lazily) if self._resume else None

    def _claim(self) -> None:
        """The lock of a process that died is free."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            self._lock_status = self._lock_path.stat()
        except filelock.Timeout:
            raise InputError(f"{self.path}: another run is using this folder; choose another --out") from None
        except OSError as error:
            raise InputError(f"{self.path}: cannot be the run's folder: {error.strerror}") from None
        if not os.access(self.path, os.W_OK):  # the lock's file may be older than that
            raise InputError(f"{self.path}: cannot be the run's folder, since it is read-only")
        present = [path for path in self._own_files() if path.exists()]
        if present == [self._recipe_path]:  # a run's is written after its history, and deleted before it
            raise InputError(
                f"{self._recipe_path} is not of a run, and one would replace it; rename it, "
                "or choose another --out"
            )
        if present and not (self._resume or self._overwrite):
            raise InputError(
                f"{self.path} already holds a run; go on with --resume, replace it with --overwrite, "
                "or choose another --out"
            )

    def _check_still_ours(self) -> None:
        """Deleting a folder does not stop its run, which would then write into that of the next."""
        if self._lock_path.exists() and not os.path.samestat(self._lock_path.stat(), self._lock_status):
            raise TrainingError(f"{self.path} was deleted or moved, and is now another run's folder")

    def release(self) -> None:
        self._lock.release()

    def _newest_whole_checkpoint(self, lazily: bool) -> Checkpoint | None:
        for path in reversed(self.checkpoint_paths()):
            try:
                return Checkpoint.from_content(path, *tensor_file.read(path, lazily))
            except DamagedFileError as error:
                if path == self.checkpoint_paths()[0]:
                    raise InputError(f"{error}, and there is no older one; --overwrite starts anew") from None
                log.warning("%s; using the one before.", error)
                self._damaged.append(path)
        if self.model_path.exists():
            raise InputError(
                f"{self.path} holds a model but no checkpoint to resume; train on from it with --init, "
                "or replace it with --overwrite"
            )
        return None

    def begin(self, recipe: Recipe, history: list[Epoch]) -> None:
        """Clear away what an earlier run left, and start the records. Other files are never touched."""
        if not self._lock.is_locked:
            self._claim()
        self._checkpoint_folder.mkdir(exist_ok=True)
        partial = [
            *self._checkpoint_folder.glob(".step-*.partial"),
            *self._model_folder.glob(".epoch-*.partial"),
        ]
        for path in (self.model_path, self._recipe_path, self._history_path):
            partial += self.path.glob(f".{path.name}.*.partial")
        for path in partial + (self._own_files() if self._overwrite else self._damaged):
            path.unlink(missing_ok=True)
        with replacing(self._history_path) as temporary:
            temporary.write_bytes(msgspec.json.Encoder().encode_lines(history))
        with replacing(self._recipe_path) as temporary:
            temporary.write_text(text.to_toml(recipe), encoding="utf-8")

    def record(self, epoch: Epoch) -> None:
        self._check_still_ours()
        with writing(self._history_path), self._history_path.open("ab") as file:
            file.write(msgspec.json.encode(epoch) + b"\n")

    def add(self, checkpoint: Checkpoint) -> None:
        """The newest few stay, and the one with the lowest validation loss."""
        self._check_still_ours()
        checkpoint.save(self._checkpoint_path(checkpoint.steps))
        best = checkpoint.run.best_checkpoint
        for path in self.checkpoint_paths()[: -checkpoint.recipe.checkpoints.keep]:
            if not (best and path == self._checkpoint_path(best[1])):
                path.unlink(missing_ok=True)

    def _checkpoint_path(self, steps: int) -> Path:
        return self._checkpoint_folder / f"step-{steps:012}.safetensors"

    def save_model(
        self, recipe: Recipe, fitted: Fitted, weights: Mapping[str, Tensor], epoch: int | None = None
    ) -> None:
        """As the run's model, or as that of an `epoch`, which nothing replaces."""
        path = self.model_path if epoch is None else self._model_folder / f"epoch-{epoch:04}.safetensors"
        self._check_still_ours()
        path.parent.mkdir(exist_ok=True)
        tensor_file.write(path, tensor_file.Header.of(recipe, fitted), weights)

    def checkpoint_paths(self) -> list[Path]:
        """Oldest first."""
        paths = self._checkpoint_folder.glob("*.safetensors")
        return sorted(path for path in paths if _CHECKPOINT_NAME.fullmatch(path.name))

    def _own_files(self) -> list[Path]:
        # Models go first: a kill while these are deleted must not leave one without a checkpoint.
        models = [path for path in self._model_folder.glob("*") if _MODEL_NAME.fullmatch(path.name)]
        return [self.model_path, *models, *self.checkpoint_paths(), self._recipe_path, self._history_path]
