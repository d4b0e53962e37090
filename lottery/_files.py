"""Writing a file so that a kill, a full disk or another process leaves the old one whole."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
from jax.experimental import multihost_utils

PARTIAL = ".partial"


def write_atomically(file: Path, content: bytes, writer: str = "") -> None:
    """`writer` keeps apart those that may write one file at once."""
    partial = file.with_name(file.name + writer + PARTIAL)
    try:
        with partial.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def one_writer() -> Iterator[Callable[[Path, str], None]]:
    """Of several processes the first writes, and no other reads the folder meanwhile."""

    def write(file: Path, text: str) -> None:
        if jax.process_index() == 0:
            write_atomically(file, text.encode())

    _wait_for_all_processes()
    yield write
    _wait_for_all_processes()


def _wait_for_all_processes() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("lottery")
