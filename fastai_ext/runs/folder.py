"""The paths of a run's files."""

import hashlib
from contextlib import AbstractContextManager
from pathlib import Path

from fastai_ext.checkpoints.store import RunFiles, run_lock

__all__ = ["RunFolder", "file_hash"]


class RunFolder:
    """Where the files of the run in `path` are, whether or not they exist."""

    NAME = "train"  # the `save` of `fit_and_log`

    def __init__(self, path: Path) -> None:
        self.path, self.fit = path, RunFiles(path, Path("checkpoints"), self.NAME)
        self.config, self.record = path / "config.yaml", path / "run.json"
        self.pairs = path / "checkpoints" / "pairs.json"
        self.predictor, self.report = path / "predictor.safetensors", path / "report.html"
        self.scores, self.picture = path / "class_scores.csv", path / "predictions.png"
        self.results = [self.predictor, self.scores, self.picture, self.report]
        self.hashed = [*self.results, self.fit.csv, self.fit.best]  # by a finished run's record

    def checkpoints(self) -> list[Path]:
        """Return every saved model of the fit."""
        return list(self.fit.best.parent.glob(f"{self.NAME}*.pth"))

    def has_model(self) -> bool:
        """Return whether a model was saved here, so that the run's settings are fixed."""
        return self.predictor.exists() or bool(self.checkpoints())

    def is_plainly_a_run(self) -> bool:
        """Return whether the other files show this to be a run, whatever its run.json holds."""
        return self.pairs.is_file() and self.has_model()

    def is_run(self) -> bool:
        """Return whether a run has claimed this folder."""
        return self.record.exists() or self.is_plainly_a_run()

    def locked(self) -> AbstractContextManager[None]:
        """Keep other processes from training here."""
        return run_lock(self.path / ".lock", str(self.path))


def file_hash(path: Path) -> str:
    """Return a short hash of a file's bytes, or "" if there is no such file."""
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]
