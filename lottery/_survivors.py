"""An optimizer that keeps state for surviving weights only."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.core import Tracer

from cocob_optax._trees import Path, PyTree, leaves_by_path, map_by_path, path_name


class SurvivorState(NamedTuple):
    indices: dict[str, Array]  # for each pruned leaf, its survivors' places in the flattened leaf
    inner_state: PyTree


def on_survivors(
    inner: optax.GradientTransformationExtraArgs, mask: PyTree
) -> optax.GradientTransformationExtraArgs:
    """Only `init` reads `mask`, so one `update` serves every mask, compiled anew for each count."""

    def init(params: PyTree) -> SurvivorState:
        weights = leaves_by_path(params)
        indices = {
            path_name(path): jnp.asarray(_survivors(path, keep))
            for path, keep in leaves_by_path(mask).items()
            if path in weights
        }
        return SurvivorState(indices, inner.init(_gathered(indices, params)))

    def update(
        updates: PyTree, state: SurvivorState, params: PyTree, **extra_args: Any
    ) -> tuple[PyTree, SurvivorState]:
        gather = functools.partial(_gathered, state.indices)
        steps, inner_state = inner.update(
            gather(updates), state.inner_state, gather(params), **extra_args
        )
        weights = leaves_by_path(params)

        def scatter(path: Path, step: Array) -> Array:
            if (index := state.indices.get(path_name(path))) is None:
                return step
            flat = jnp.zeros(weights[path].size, step.dtype).at[index].set(step.ravel(), **_ORDERED)
            return flat.reshape(weights[path].shape)

        return map_by_path(scatter, steps), state._replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]


_ORDERED: dict[str, Any] = {
    "indices_are_sorted": True,
    "unique_indices": True,
    "mode": "promise_in_bounds",
}


def _survivors(path: Path, keep: Any) -> np.ndarray:
    if isinstance(keep, Tracer) or keep.size >= 2**31:
        raise ValueError(
            f"compact=True needs the mask of {path_name(path)} outside jit and vmap, as it decides "
            "the state's shapes, and with fewer than 2**31 weights."
        )
    return np.flatnonzero(keep).astype(np.int32)


def _gathered(indices: dict[str, Array], tree: PyTree) -> PyTree:
    def gather(path: Path, x: Any) -> Any:
        if (index := indices.get(path_name(path))) is None:
            return x
        # With as many axes as before, since rules such as "decay only matrices" count them.
        return jnp.ravel(x).at[index].get(**_ORDERED).reshape((1,) * (x.ndim - 1) + index.shape)

    return map_by_path(gather, tree)
