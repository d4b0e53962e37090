"""A run folder: finished trainings on disk, safe against a kill or a full disk at any moment.

A training counts as finished once its result.json exists. That file is written last, and by an
atomic rename. docs/run-folders.md gives the format.
"""

import contextlib
import csv
import dataclasses
import io
import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
lazy import filelock

from cocob_optax._trees import PyTree
from lottery._checkpoints import checkpointer, read_arrays, root_cause, write_arrays
from lottery._files import PARTIAL, one_writer
from lottery._fingerprints import differences
from lottery._placement import nested, template
from lottery._results import Criterion, Level, Result, Weights
from lottery._stores import Address, Like, Saved, field_templates, restored, to_saved

FORMAT_VERSION = 1
_MANIFEST = "run.json"
_LOCK = ".lock"


class RunFolder:
    def __init__(self, path: str | os.PathLike) -> None:
        if "://" in os.fspath(path):
            raise ValueError(f"{path} is a URL. Pass a local folder, or mount that storage as one.")
        self.path = Path(path).expanduser().resolve()
        self._saving = threading.Lock()
        self._rows: dict[Address, dict[str, Any]] = {}

    @contextlib.contextmanager
    def writing(self, settings: dict[str, Any], plan: dict[str, Any]) -> Iterator[None]:
        """Starts or resumes a run with these settings, and holds the folder's lock."""
        checkpointer(self.path)  # a missing Orbax should stop the run before it trains
        self.path.mkdir(parents=True, exist_ok=True)
        names = {entry.name for entry in self.path.iterdir()}
        if _MANIFEST not in names and names - {_LOCK, _MANIFEST + PARTIAL}:
            raise FileExistsError(
                f"{self.path} holds other files and is not a run folder. "
                "Choose a new or empty folder."
            )
        try:
            lock = contextlib.nullcontext()
            if jax.process_index() == 0:
                lock = filelock.FileLock(self.path / _LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise BlockingIOError(
                f"Another process is running a search in {self.path}. "
                "Wait for it, or choose another folder."
            ) from None
        with lock:
            if (self.path / _MANIFEST).exists():
                saved = self.manifest()["settings"]
                if changed := differences(saved, json.loads(_to_json(settings))):
                    raise ValueError(
                        f"{self.path} holds a run with other settings: {'; '.join(changed)}. "
                        "Repeat its settings to resume it, or choose another folder."
                    )
                settings = saved
            manifest = {"format": FORMAT_VERSION, "settings": settings, "plan": plan}
            with one_writer() as write:
                write(self.path / _MANIFEST, _to_json(manifest | {"finished": False}, indent=1))
                # A kill may have come between a result and its row.
                if results := self.results():
                    write(self.path / "results.csv", self._table(results))
            yield
            with one_writer() as write:
                write(self.path / _MANIFEST, _to_json(manifest | {"finished": True}, indent=1))

    def manifest(self) -> dict[str, Any]:
        if not (self.path / _MANIFEST).is_file():
            raise FileNotFoundError(
                f"{self.path} is not a run folder, as it has no {_MANIFEST}. "
                "Pass the folder that a search had as its `out`."
            )
        manifest = _read_json(self.path / _MANIFEST, "format")
        if manifest["format"] != FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format {manifest['format']!r}, and this release reads format "
                f"{FORMAT_VERSION}. Upgrade cocob-optax."
            )
        return manifest

    def criterion(self) -> Criterion:
        return Criterion(**self.manifest()["plan"]["criterion"])

    def results(self, trial: int | str = "*", level: int | str = "*") -> list[Result]:
        files = self.path.glob(f"trial_{trial}/level_{level}/*/result.json")
        return sorted(map(_read_result, files), key=lambda r: _order(r.trial, r.level, r.branch))

    def result(self, address: Address) -> Result | None:
        file = self._folder(address) / "result.json"
        return _read_result(file) if file.exists() else None

    def arrays(self, address: Address, like: Like = (None, None)) -> Saved:
        """On the host, except those that `like` shards."""
        folder = self._folder(address)
        paths = _read_json(folder / "result.json", "arrays")["arrays"]
        return read_arrays(folder, paths, field_templates(like))

    def weights(self, address: Address, like: Like) -> Weights:
        return restored(self.arrays(address, like), like)

    def save(self, result: Result, weights: Weights | None) -> None:
        folder = self._folder(Address(result.trial, result.level, result.branch))
        record = dataclasses.asdict(result)
        with self._saving:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                if weights:
                    record["arrays"] = write_arrays(folder, to_saved(weights))
                with one_writer() as write:
                    write(folder / "result.json", _to_json(record))
                    write(self.path / "results.csv", self._table([result]))
            except (OSError, ValueError) as error:
                raise OSError(
                    f"Could not save {folder}: {root_cause(error)}. Earlier trainings are safe. "
                    "If the disk is full, free some space, then repeat the search to resume it."
                ) from error

    def _folder(self, address: Address) -> Path:
        return self.path / f"trial_{address.trial}" / f"level_{address.level}" / address.branch

    def _table(self, results: list[Result]) -> str:
        """The text of results.csv, with these rows added."""
        for r in results:
            row = {"trial": r.trial, "branch": r.branch, "level": r.level, "remaining": r.remaining}
            self._rows[Address(r.trial, r.level, r.branch)] = row | r.metrics
        rows = [self._rows[address] for address in sorted(self._rows, key=lambda a: _order(*a))]
        text = io.StringIO()
        table = csv.DictWriter(
            text, list({name: None for row in rows for name in row}), lineterminator="\n"
        )
        table.writeheader()
        table.writerows(rows)
        return text.getvalue()


def load_results(folder: str | os.PathLike) -> list[Result]:
    """Every finished training in a run folder, without its weights. The run may still be going."""
    run = RunFolder(folder)
    run.manifest()
    return run.results()


def load_level(
    folder: str | os.PathLike,
    level: int,
    *,
    trial: int = 0,
    like: PyTree = None,
    state_like: PyTree = None,
) -> Level:
    """One level of a run folder, with its mask, its ticket and its trained weights.

    Args:
        folder: The search's `out`.
        level: 0 is the dense network.
        trial: Counted from 0.
        like: Parameters of the same model, whose containers and shardings the arrays take.
            Without it they come as nested dicts.
        state_like: The same for the model's state.
    """
    run = RunFolder(folder)
    criterion = run.criterion()
    branches = {result.branch: result for result in run.results(trial, level)}
    if "ticket" not in branches:
        finished = [r.level for r in run.results(trial) if r.branch == "ticket"]
        raise ValueError(
            f"Trial {trial} in {run.path} has no level {level}. Its finished levels are {finished}."
        )
    saved = run.arrays(Address(trial, level, "ticket"), template((like, state_like)))
    params_like = nested(saved["params"]) if like is None else like
    state_like = nested(saved["state"]) if state_like is None else state_like
    weights = restored(saved, template((params_like, state_like)))
    return Level(trial, level, branches, lambda: weights, criterion)


def _order(trial: int, level: int, branch: str) -> tuple:
    return trial, level, branch != "ticket", branch


def _to_json(content: Any, indent: int | None = None) -> str:
    return json.dumps(content, indent=indent, default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise ValueError(f"A run folder cannot record {value!r}. Use numbers, text, lists and dicts.")


def _read_result(file: Path) -> Result:
    names = [field.name for field in dataclasses.fields(Result)]
    record = _read_json(file, *names)
    return Result(**{name: record[name] for name in names})


def _read_json(file: Path, *required: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        content = json.loads(file.read_bytes())
        if isinstance(content, dict) and content.keys() >= set(required):
            return content
    raise ValueError(f"{file} is damaged, or was not written by a search. Restore it from a copy.")
