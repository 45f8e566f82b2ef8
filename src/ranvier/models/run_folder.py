"""A run's folder: its lock, its history, and its checkpoints."""

import errno
import logging
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import filelock
import msgspec

from ranvier.cluster.tensors import Tensor
from ranvier.data.preprocessor import Preprocessor
from ranvier.errors import InputError, TrainingError, spell_option
from ranvier.models import tensor_file
from ranvier.models.checkpoint import Checkpoint
from ranvier.models.epoch import Epoch
from ranvier.models.tensor_file import DamagedFileError
from ranvier.recipe import Recipe, text
from ranvier.system.files import replacing, retry_while_in_use, writing

MODEL_FILE = "model.safetensors"
_CHECKPOINT_NAME = re.compile(r"step-\d{12}\.safetensors")
_MODEL_NAME = re.compile(r"epoch-\d{4,}\.safetensors")
_EXPORT_NAME = re.compile(r"epoch-\d{4,}\.(bin|nn|nnue|onnx|vec)")

log = logging.getLogger("ranvier")


class RunFiles:
    """The places of a run's files within a folder."""

    def __init__(self, path: Path) -> None:
        self.path, self.model = path, path / MODEL_FILE
        self.recipe, self.history = path / "recipe.toml", path / "history.jsonl"
        self.checkpoint_folder, self.model_folder = path / "checkpoints", path / "models"
        self.export_folder = path / "exports"

    def list_checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(
            path for path in self.checkpoint_folder.glob("*") if _CHECKPOINT_NAME.fullmatch(path.name)
        )

    def list_epoch_models(self) -> list[Path]:
        return [path for path in self.model_folder.glob("*") if _MODEL_NAME.fullmatch(path.name)]

    def list_exports(self) -> list[Path]:
        return [path for path in self.export_folder.glob("*") if _EXPORT_NAME.fullmatch(path.name)]

    def locate_model(self, epoch: int) -> Path:
        return self.model_folder / f"epoch-{epoch:04}.safetensors"

    def list_present(self) -> list[Path]:
        paths = [self.model, *self.list_epoch_models(), *self.list_checkpoints(), self.recipe, self.history]
        return [path for path in paths + self.list_exports() if path.exists()]


class RunFolder:
    """A run that replaces another writes into a folder of its own within this one, until it has a model."""

    def __init__(self, path: Path, *, resume: bool, overwrite: bool) -> None:
        self.path = path
        self._files = self._written = RunFiles(path)
        self._staged, self._arriving = RunFiles(path / ".next-run"), RunFiles(path / ".next-run-saved")
        self._lock_path = path / ".lock"
        self._lock = filelock.FileLock(self._lock_path, timeout=0)
        self._resume, self._overwrite = resume, overwrite
        self._damaged: list[Path] = []

    def claim_if_present(self, lazily: bool, init: Path | None) -> Checkpoint | None:
        """Lock a folder that exists, and give the checkpoint to resume. `begin` makes one that does not."""
        if init and init.resolve() in [path.resolve() for path in (self.path, *self._files.list_present())]:
            raise InputError(
                f"{spell_option('init', str(init))} belongs to the run in {self.path}, and a new run in that "
                f"folder would delete it; {_choose_another()}"
            )
        if not self.path.exists():
            parent = next(each for each in self.path.absolute().parents if each.exists())
            if not (parent.is_dir() and os.access(parent, os.W_OK)):
                raise InputError(
                    f"{self.path}: cannot be the run's folder: {parent} is not a writable folder"
                )
            # Whatever appears here before `begin` is another process's run.
            self._resume = self._overwrite = False
            return None
        self._claim()
        return self._newest_whole_checkpoint(lazily) if self._resume else None

    def _claim(self) -> None:
        """Lock the folder. A lock that a dead process left does not block this."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            self._lock_status = self._lock_path.stat()
        except filelock.Timeout:
            raise InputError(f"{self.path}: another run is using this folder; {_choose_another()}") from None
        except OSError as error:
            raise InputError(f"{self.path}: cannot be the run's folder: {error.strerror}") from None
        if not os.access(self.path, os.W_OK):  # the lock's file may be older than that
            raise InputError(f"{self.path}: cannot be the run's folder, since it is read-only")
        self._finish_replacing()
        present = self._files.list_present()
        if present == [self._files.recipe]:  # a run's is written after its history
            raise InputError(
                f"{self._files.recipe} does not belong to a run, and a new run would replace it; rename it, "
                f"or {_choose_another()}"
            )
        if present and not (self._resume or self._overwrite):
            raise InputError(
                f"{self.path} already holds a run; continue it with {spell_option('resume', True)}, replace "
                f"it with {spell_option('overwrite', True)}, or {_choose_another()}"
            )

    def _finish_replacing(self) -> None:
        """Put a saved new run in the old one's place. If this is killed, the next claim finishes the work."""
        if self._staged.model.exists():  # which is saved last
            files = self._files
            for path in files.list_exports() + files.list_epoch_models() + files.list_checkpoints():
                retry_while_in_use(path.unlink)
            # From here on, every checkpoint is the new run's.
            retry_while_in_use(partial(self._staged.path.rename, self._arriving.path))
        if self._arriving.path.exists():
            for path in self._arriving.list_present():
                (place := self.path / path.relative_to(self._arriving.path)).parent.mkdir(exist_ok=True)
                retry_while_in_use(partial(_move, path, place))
            retry_while_in_use(partial(shutil.rmtree, self._arriving.path))

    def _is_another_runs(self) -> bool:
        """Deleting a folder does not stop its run, which would then write into that of the next."""
        return self._lock_path.exists() and not os.path.samestat(self._lock_path.stat(), self._lock_status)

    def _check_still_ours(self) -> None:
        if self._is_another_runs():
            raise TrainingError(f"{self.path} was deleted or moved, and is now another run's folder")

    def release(self) -> None:
        if self._written is self._staged and not (self._staged.model.exists() or self._is_another_runs()):
            shutil.rmtree(self._staged.path, ignore_errors=True)
        self._lock.release()

    def _newest_whole_checkpoint(self, lazily: bool) -> Checkpoint | None:
        paths, overwrite = self._files.list_checkpoints(), spell_option("overwrite", True)
        for path in reversed(paths):
            try:
                return Checkpoint.from_content(path, *tensor_file.read(path, lazily))
            except DamagedFileError as error:
                if path == paths[0]:
                    raise InputError(
                        f"{error}, and there is no older checkpoint; use {overwrite} to start again"
                    ) from None
                log.warning("%s; using the one before.", str(error))  # a kept error keeps its file open
                self._damaged.append(path)
        if self._files.model.exists():
            raise InputError(
                f"{self.path} holds a model but no checkpoint to resume; start a new run from the model in "
                f"another folder with {spell_option('init', str(self.path))}, or replace it with {overwrite}"
            )
        if self._files.history.exists() and not _is_history(self._files.history):
            raise InputError(
                f"{self._files.history} does not belong to a run, and a new run would replace it; rename it, "
                f"or {_choose_another()}"
            )
        return None

    def begin(self, recipe: Recipe, history: list[Epoch]) -> None:
        """Clear away what a killed run left, and start the records. Other files are never touched."""
        if not self._lock.is_locked:
            self._claim()
        files = self._files
        unfinished = [
            *files.checkpoint_folder.glob(".step-*.partial"),
            *files.model_folder.glob(".epoch-*.partial"),
            *files.export_folder.glob(".epoch-*.partial"),
        ]
        for path in (files.model, files.recipe, files.history):
            unfinished += self.path.glob(f".{path.name}.*.partial")
        for path in unfinished + self._damaged:
            retry_while_in_use(partial(path.unlink, missing_ok=True))
        if self._staged.path.exists():
            retry_while_in_use(partial(shutil.rmtree, self._staged.path))
        self._overwrite = self._overwrite and bool(set(files.list_present()) - {files.recipe, files.history})
        if self._overwrite:
            self._written = files = self._staged
        files.checkpoint_folder.mkdir(parents=True, exist_ok=True)
        with replacing(files.history) as temporary:
            temporary.write_bytes(msgspec.json.Encoder().encode_lines(history))
        with replacing(files.recipe) as temporary:
            temporary.write_text(text.to_toml(recipe), encoding="utf-8")

    def record(self, epoch: Epoch) -> None:
        def append() -> None:
            with self._written.history.open("ab") as file:
                file.write(msgspec.json.encode(epoch) + b"\n")

        self._check_still_ours()
        with writing(self._written.history):
            retry_while_in_use(append)

    def add(self, checkpoint: Checkpoint) -> None:
        """Add a checkpoint. The newest few are kept, and so is the one with the lowest validation loss."""
        self._check_still_ours()
        checkpoint.save(self._checkpoint_path(checkpoint.steps))
        best = checkpoint.run.best_checkpoint
        for path in self._written.list_checkpoints()[: -checkpoint.recipe.checkpoints.keep]:
            if not (best and path == self._checkpoint_path(best[1])):
                with suppress(PermissionError):  # one that is open on Windows goes at a later save
                    path.unlink(missing_ok=True)

    def _checkpoint_path(self, steps: int) -> Path:
        return self._written.checkpoint_folder / f"step-{steps:012}.safetensors"

    def save_model(
        self, recipe: Recipe, fitted: Preprocessor, weights: Mapping[str, Tensor], epoch: int | None = None
    ) -> None:
        """Save the run's model or, with `epoch`, that epoch's model, which is never replaced."""
        files = self._written
        path = files.model if epoch is None else files.locate_model(epoch)
        self._check_still_ours()
        path.parent.mkdir(exist_ok=True)
        tensor_file.write(path, tensor_file.Header.of(recipe, fitted), weights)
        if path == self._staged.model:
            try:
                self._finish_replacing()
            except OSError as error:
                raise TrainingError(
                    f"cannot replace the old run in {self.path}: {error}. The new run is saved. After you "
                    f"fix that, {spell_option('resume', True)} puts it in place and continues it."
                ) from None
            self._written, self._overwrite = self._files, False

    def locate_export(self, epoch: int, suffix: str) -> tuple[Path, Path]:
        """An epoch's saved model, and the place of its export."""
        model = self._written.locate_model(epoch)
        return model, self._written.export_folder / f"{model.stem}.{suffix}"

    def find_last_checkpoint(self) -> Path | None:
        """This run's last checkpoint, never one from the run that it replaces."""
        return None if self._overwrite else max(self._files.list_checkpoints(), default=None)


def _move(path: Path, place: Path) -> None:
    """It is atomic, unless a folder such as `checkpoints` links to another disk."""
    try:
        path.replace(place)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        shutil.move(path, place)


def _is_history(path: Path) -> bool:
    """Whether the file is empty or starts like a first epoch's record, which may be incomplete."""
    start = b'{"epoch":1,"samples":'
    with path.open("rb") as file:
        return start.startswith(file.read(len(start)))


def _choose_another() -> str:
    return f"choose another {spell_option('out')}"
