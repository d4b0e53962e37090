"""Settings that are code or data, as numbers that a run folder can store and compare.

Functions are known by what they compute, not by their text or compiled form, so a renamed
function or a newer JAX still resumes a run.
"""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from cocob_optax._sharding import for_every_host
from cocob_optax._trees import PyTree, leaves_by_path, path_name
from lottery._batches import Arrays, Batches, Stream
from lottery._loss import Loss
from lottery._pruning import by_name
from lottery._settings import Procedure
from lottery._training import Training

_PROBE = "~"  # marks numbers that may differ by rounding
_TOLERANCE = 1e-3


def differences(saved: dict[str, Any], given: dict[str, Any], prefix: str = "") -> list[str]:
    """A phrase for each setting that differs."""
    found = []
    for name in {**saved, **given}:
        old, new = saved.get(name), given.get(name)
        if not (isinstance(old, dict) and isinstance(new, dict)):
            if old != new:
                found.append(f"{prefix}{name} was {_shown(old)} and is now {_shown(new)}")
        elif _PROBE not in old.keys() & new.keys():
            found += differences(old, new, f"{prefix}{name}: ")[:3]
        elif old.get("on") == new.get("on") and not _close(old[_PROBE], new[_PROBE]):
            found.append(f"{prefix}{name} behaves differently")
    return found


def _shown(value: Any) -> str:
    return "unset" if value is None else "given" if isinstance(value, dict) else repr(value)


def _close(a: list, b: list) -> bool:
    noise = 1e-9 * np.nan_to_num(np.abs(a), posinf=0).max(initial=0)  # where sums cancel to zero
    return np.shape(a) == np.shape(b) and np.allclose(a, b, _TOLERANCE, noise, equal_nan=True)


def of_search(procedure: Procedure, params: PyTree, state: PyTree, mask: PyTree) -> dict[str, Any]:
    return vars(procedure) | {
        "fraction": by_name(procedure.fraction),
        "layer_axis": {name: str(axis) for name, axis in by_name(procedure.layer_axis).items()},
        "score": of_function(procedure.score) if callable(procedure.score) else procedure.score,
        "structure": procedure.structure and repr(procedure.structure),
        "params": _of_shapes(params),
        "state": _of_shapes(state),
        "prunable": _of_shapes(mask),
        "init": _of_values(params),
    }


def _of_shapes(tree: PyTree) -> dict[str, str]:
    return {
        path_name(path): f"{x.dtype}{list(x.shape)}" for path, x in leaves_by_path(tree).items()
    }


def of_function(function: Callable) -> str:
    """Its name, and any numbers bound to it: there is no cheap way to try a training function."""
    if isinstance(function, functools.partial):
        bound = function.keywords.items()
        numbers = [f"{name}={x}" for name, x in sorted(bound) if isinstance(x, int | float)]
        return ", ".join([of_function(function.func), *numbers])
    return getattr(function, "__name__", type(function).__name__)


def of_training(training: Training, params: PyTree, state: PyTree) -> dict[str, Any]:
    data = training.train_data
    # Validation batches cut from arrays are too large to differentiate. A stream's first batch is
    # not taken from the training data, where it would be lost to an iterator.
    batch = next(data.endless(0) if isinstance(data, Arrays) else iter(training.validation))
    return {
        "batch_size": data.batch_size if isinstance(data, Arrays) else None,
        "eval_every": training.eval_every,
        "train_data": _of_data([data.tree] if isinstance(data, Arrays) else data),
        "validation_data": _of_data(training.validation),
        "test_data": training.test and _of_data(training.test),
        "loss": _of_loss(training.loss, params, state, batch),
        "metrics": training.metric_names(params, state),
        "optimizer": _of_optimizer(
            training.optimizer, training.eval_params, params, training.steps
        ),
    }


def _of_data(batches: Batches) -> str:
    if isinstance(batches, Stream):
        if not isinstance(batches.source, list):
            # It may be shuffled, endless or slow to read. A PyTorch loader tells its batch size.
            return f"a stream, batch size {getattr(batches.source, 'batch_size', 'unknown')}"
        return f"{len(batches.source)} batches, {_of_data(list(batches))}"
    checksums: dict[int, int] = {}  # one a leaf, so that they do not depend on the batch size
    for batch in batches:
        for i, x in enumerate(jax.tree.leaves(batch)):
            if not getattr(x, "is_fully_addressable", True):
                return "spread over several hosts"
            checksums[i] = zlib.crc32(
                np.ascontiguousarray(x).view(np.uint8).data, checksums.get(i, 0)
            )
    return "crc32 " + " ".join(f"{checksum:08x}" for checksum in checksums.values())


def _of_values(tree: PyTree) -> dict[str, list]:
    """Each leaf's total size and its first entry."""
    numbers = jax.device_get([_size_and_first(x) for x in jax.tree.leaves(tree) if jnp.size(x)])
    return {_PROBE: np.array(numbers, float).tolist()}


@jax.jit
def _size_and_first(x: Array) -> list[Array]:
    def measure(x: Array) -> list[Array]:
        # Picked out by a sum, since indexing would gather a sharded axis.
        index = sum(jnp.indices(x.shape, sparse=True))
        return [y.sum(dtype=jnp.float32) for y in (jnp.abs(x), jnp.where(index == 0, x, 0))]

    return for_every_host(measure, x)


def _of_loss(loss: Loss, params: PyTree, state: PyTree, batch: PyTree) -> dict[str, list]:
    """What it does in training and in evaluation, on a made-up batch shaped like `batch`."""

    def made_up(x: Array) -> np.ndarray:
        ramp = (np.arange(x.size) % 17 / 16).reshape(x.shape)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            # Pixels may vary, but the only label or token sure to be valid is a small one.
            ramp = 255 * ramp if x.dtype == np.uint8 and x.ndim > 2 else np.ones(x.shape)
        return ramp.astype(x.dtype)

    def total_size(tree: PyTree) -> Any:
        return sum(jnp.abs(x).sum(dtype=jnp.float32) for x in jax.tree.leaves(tree))

    @jax.jit
    def probe(params: PyTree, state: PyTree, batch: PyTree) -> list[Any]:
        call = functools.partial(loss, batch=batch, state=state, key=jax.random.key(0))
        (value, (_, new_state)), grads = jax.value_and_grad(call, has_aux=True)(
            params, training=True
        )
        pairs = zip(jax.tree.leaves(new_state), jax.tree.leaves(state), strict=True)
        moves = [new - old for new, old in pairs if jnp.issubdtype(old.dtype, jnp.floating)]
        metrics = call(params, training=False)[1][0]
        return [value, total_size(grads), total_size(moves), *jax.tree.leaves(metrics)]

    with jax.default_matmul_precision("highest"):
        numbers = [float(x) for x in probe(params, state, jax.tree.map(made_up, batch))]
    # A stream's first batch may have another shape next time, and then tells nothing.
    return {_PROBE: numbers, "on": [list(x.shape) for x in jax.tree.leaves(batch)]}


def _of_optimizer(
    optimizer: optax.GradientTransformation, eval_params: Callable, params: PyTree, steps: int
) -> dict[str, Any]:
    """How far it steps, in each part of a whole schedule, on a miniature of the model."""
    # Zero shows weight decay, the small gradient an epsilon, and the large one any clipping.
    gradient_sizes = np.array([0, 1e-6, 1, 1e3], np.float32)
    part_ends = np.unique([1, 10, 100, *np.linspace(0, steps, 9).astype(int)[1:]])
    tx = optax.with_extra_args_support(optimizer)

    def probe(weights: PyTree) -> list[Array]:
        def by_gradient_size(tree: PyTree) -> Array:
            rows = (jnp.pad(jnp.abs(x).ravel(), (0, 4))[:4] for x in jax.tree.leaves(tree))
            return jnp.stack([row.astype(jnp.float32) for row in rows]).sum(0)

        def step(i: Array, carry: tuple) -> tuple:
            state, totals = carry
            wobble = (i % 7 - 2).astype(jnp.float32)
            grads = jax.tree.map(
                lambda w: jnp.resize(gradient_sizes * wobble, w.shape).astype(w.dtype), weights
            )
            # The weights stay put, so that rounding cannot grow into a difference.
            updates, state = tx.update(grads, state, weights, value=jnp.float32(1))
            # Not an indexed add: XLA's GPU compiler fails on an offset that a loop searches for.
            in_part = np.arange(len(part_ends)) == (i >= part_ends).sum()
            return state, totals + jnp.where(in_part[:, None], by_gradient_size(updates)[None], 0)

        start = (tx.init(weights), jnp.zeros((len(part_ends), 4), jnp.float32))
        state, totals = jax.lax.fori_loop(0, steps, step, start)
        return [totals, by_gradient_size(eval_params(state, weights))]

    miniature = jax.tree.map(lambda w: np.ones((2,) * w.ndim, np.float32), params)
    try:
        return {_PROBE: np.vstack(jax.jit(probe)(miniature)).tolist(), "on": steps}
    except TypeError, ValueError:
        # It needs the real shapes or a loss to call, as a line search does. Know it by its state.
        state = jax.eval_shape(tx.init, params)
        return {_PROBE: [len(jax.tree.leaves(state))]}
