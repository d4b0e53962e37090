"""The word-level Penn Treebank, in Mikolov's three text files."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lottery.recipes._downloads import download
from lottery.recipes._files import FETCH_AGAIN, find_file, find_folder

_NAMES = ("ptb.train.txt", "ptb.valid.txt", "ptb.test.txt")
_END_OF_SENTENCE = "<eos>"


class Corpus(NamedTuple):
    """Three int32 vectors of tokens. Token `i` is the word `vocabulary[i]`."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    vocabulary: tuple[str, ...]


def _read_lines(path: Path) -> list[list[str]]:
    """The words of each line, with an end mark after every line that has any."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text ({error}). Unpack it if it is compressed, or save it as "
            "UTF-8."
        ) from error
    if "\0" in text:
        raise ValueError(f"{path} has NUL bytes, so it is corrupt or not UTF-8. {FETCH_AGAIN}")
    if not text.strip():
        raise ValueError(f"{path} has no words. {FETCH_AGAIN}")
    lines = (line.split() for line in text.split("\n"))
    return [[*words, _END_OF_SENTENCE] if words else [] for words in lines]


def _to_tokens(path: Path, lines: list[list[str]], token_of: dict[str, int]) -> np.ndarray:
    for number, words in enumerate(lines, start=1):
        if unknown := [word for word in words if word not in token_of]:
            raise ValueError(
                f"{path}, line {number}, has the word {unknown[0]!r}, which {_NAMES[0]} lacks. "
                "Use three complete files of the same corpus, with rare words replaced by <unk>."
            )
    return np.array([token_of[word] for words in lines for word in words], np.int32)


def load_ptb(source: str | os.PathLike[str] = "ptb") -> Corpus:
    """Loads the Penn Treebank as tokens. The vocabulary is the training file's words, sorted.

    Args:
        source: "ptb", which is downloaded once, or a folder that holds ptb.train.txt,
            ptb.valid.txt and ptb.test.txt.

    Raises:
        ValueError, OSError: with a message that gives the file, the cause and the fix.
    """
    root = download("ptb") if source == "ptb" else Path(source).expanduser()
    folder = find_folder(root, _NAMES) if root.is_dir() else None
    if folder is None:
        raise FileNotFoundError(
            f"{root} is not a folder that holds {', '.join(_NAMES)}. "
            "Give such a folder, or the name ptb to download the files."
        )
    paths = [find_file(folder, [name]) for name in _NAMES]
    lines = {path: _read_lines(path) for path in paths}
    vocabulary = tuple(sorted({word for words in lines[paths[0]] for word in words}))
    token_of = {word: token for token, word in enumerate(vocabulary)}
    train, validation, test = (_to_tokens(path, lines[path], token_of) for path in paths)
    return Corpus(train, validation, test, vocabulary)
