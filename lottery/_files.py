"""Writing a file so that a kill or a full disk leaves the old one whole."""

import os
from pathlib import Path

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
