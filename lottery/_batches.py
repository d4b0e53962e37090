"""Batches from the two kinds of data: arrays held on the device, and streams."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cocob_optax._trees import Path, PyTree, leaves_by_path, map_by_path, path_name

# Past these, data to evaluate on is taken to be endless.
MAX_EVALUATION_BATCHES = 100_000
MAX_KEPT_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Arrays:
    """A pytree of arrays whose first axis runs over the examples."""

    tree: PyTree
    size: int
    batch_size: int

    def indices(self, seed: int, start_step: int = 0) -> Iterator[np.ndarray]:
        """Each step's examples, shuffled anew each epoch. They depend on seed and step alone."""
        batch_size = min(self.batch_size, self.size)
        per_epoch = self.size // batch_size
        first_epoch, skipped = divmod(start_step, per_epoch)
        for epoch in itertools.count(first_epoch):
            order = np.random.default_rng([seed, epoch]).permutation(self.size).astype(np.int32)
            yield from order[: per_epoch * batch_size].reshape(per_epoch, batch_size)[skipped:]
            skipped = 0

    def endless(self, seed: int) -> Iterator[PyTree]:
        return (jax.tree.map(lambda x, i=i: x[i], self.tree) for i in self.indices(seed))


@dataclass(frozen=True)
class Stream:
    """Batches that the user makes: an iterable, or a function from an epoch's seed to one."""

    name: str
    source: Any

    def epoch(self, seed: int) -> Iterator[PyTree]:
        batch = None
        for batch in self.source if isinstance(self.source, Iterable) else self.source(seed):
            yield _as_arrays(self.name, batch)
        if batch is None:
            raise ValueError(
                f"{self.name} is empty, or is an iterator that has run out. Pass something that "
                "can be iterated again, or a function from a seed to the batches."
            )

    def endless(self, seed: int) -> Iterator[PyTree]:
        for epoch in itertools.count():
            yield from self.epoch((seed + epoch) % 2**31)

    def __iter__(self) -> Iterator[PyTree]:
        return _finite(self.name, self.epoch(0), keep=False)


type Batches = list[PyTree] | Stream


def training_data(data: Any, batch_size: int) -> Arrays | Stream:
    if not _is_arrays(data):
        return _stream("train_data", data)
    size = _checked_size("train_data", data)
    return Arrays(jax.tree.map(jnp.asarray, _as_arrays("train_data", data)), size, batch_size)


def evaluation_data(name: str, data: Any, batch_size: int) -> Batches:
    """Something that gives every batch each time it is iterated."""
    if _is_arrays(data):
        size = _checked_size(name, data)
        # Equal batches need one compilation only.
        step = next(
            (n for n in range(batch_size, batch_size // 2, -1) if size % n == 0), batch_size
        )
        arrays = _as_arrays(name, data)
        return [
            jax.tree.map(lambda x, i=i: jnp.asarray(x[i : i + step]), arrays)
            for i in range(0, size, step)
        ]
    stream = _stream(name, data)
    return list(_finite(name, stream.epoch(0), keep=True)) if isinstance(data, Iterator) else stream


def batch_length(batch: PyTree) -> int:
    return next((len(x) for x in jax.tree.leaves(batch) if np.ndim(x)), 1)


def _finite(name: str, batches: Iterable[PyTree], *, keep: bool) -> Iterator[PyTree]:
    kept_bytes = 0
    for count, batch in enumerate(batches):
        kept_bytes += keep * sum(x.nbytes for x in jax.tree.leaves(batch))
        if count >= MAX_EVALUATION_BATCHES or kept_bytes > MAX_KEPT_BYTES:
            raise ValueError(
                f"{name} seems endless: the limits are {MAX_EVALUATION_BATCHES:,} batches, and "
                f"{MAX_KEPT_BYTES >> 30} GiB for an iterator that can be read only once. "
                "Pass one epoch of it, as something that can be iterated again."
            )
        yield batch


def _stream(name: str, data: Any) -> Stream:
    if isinstance(data, Iterable) or callable(data):
        return Stream(name, data)
    raise ValueError(
        f"{name} is a {type(data).__name__}. Pass arrays such as (inputs, labels), an iterable of "
        "batches, or a function from a seed to one. Put a data set of single examples in a loader."
    )


def _is_arrays(data: Any) -> bool:
    if isinstance(data, str | bytes):
        raise ValueError(f"The data is the text {data!r}. Load it first, and pass its arrays.")
    if isinstance(data, list):  # a list is a list of batches
        if (
            data
            and all(hasattr(x, "shape") for x in data)
            and len({np.shape(x)[1:] for x in data}) > 1
        ):
            raise ValueError(
                "A list is read as a list of batches, but these arrays are not alike. "
                "Pass the arrays of a whole data set as a tuple."
            )
        return False
    return hasattr(data, "shape") or (data is not None and not jax.tree_util.all_leaves([data]))


def _as_arrays(name: str, tree: PyTree) -> PyTree:
    def as_array(path: Path, x: Any) -> Any:
        array = x if isinstance(x, jax.Array) else np.asarray(x)
        if isinstance(array, np.ndarray) and array.dtype.kind in "OSU":
            raise ValueError(
                f"{name} holds text or objects at {path_name(path)}. Leave that field out, or "
                "turn it into numbers."
            )
        return array

    return map_by_path(as_array, tree)


def _checked_size(name: str, data: PyTree) -> int:
    shapes = {path_name(path): np.shape(x) for path, x in leaves_by_path(data).items()}
    sizes = {shape[0] if shape else 0 for shape in shapes.values()}
    if len(sizes) != 1 or 0 in sizes:
        listed = ", ".join(
            f"{path}: {tuple(shape)}" for path, shape in itertools.islice(shapes.items(), 8)
        )
        raise ValueError(
            f"{name} must hold arrays with the same, non-zero number of examples along their "
            f"first axis, but their shapes are {listed or 'none'}."
        )
    return sizes.pop()
