"""Checks on the user's `init`, and one form for what it returns."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cocob_optax._trees import Path, PyTree, leaves_by_path, map_by_path, path_name


def with_state(
    init: Callable[[Array], PyTree], has_state: bool
) -> Callable[[Array], tuple[PyTree, PyTree]]:
    """`key -> (params, state)`, on the device."""
    if not callable(init):
        raise ValueError(
            "init must be a function from a key to the parameters. For weights that you already "
            "have, pass `lambda key: params` and controls=()."
        )

    def init_model(key: Array) -> tuple[PyTree, PyTree]:
        model = init(key)
        if has_state and not (isinstance(model, tuple) and len(model) == 2):
            raise ValueError("The model has state, so init must return (params, state).")
        params, state = model if has_state else (model, None)
        return map_by_path(_on_device, params), map_by_path(_on_device, state)

    return init_model


def check_varies(first: PyTree, second: PyTree, prunable: Iterable[Path]) -> None:
    a, b = leaves_by_path(first), leaves_by_path(second)
    if all(jnp.array_equal(a[path], b[path]) for path in prunable):
        raise ValueError(
            "init returns the same weights for any key, so the reinit control would only repeat "
            "the ticket. Use the key, or pass controls=()."
        )


def check_trainable(params: PyTree) -> None:
    """Gradient descent would run on BatchNorm's statistics without complaint."""

    def is_statistic(node: Any) -> bool:
        return type(node).__name__ == "BatchStat"

    for path, leaf in leaves_by_path(params, is_statistic).items():
        if (
            is_statistic(leaf)
            or "batch_stats" in path
            or not jnp.issubdtype(_dtype(leaf), jnp.inexact)
        ):
            raise ValueError(
                f"{path_name(path)} is state, not a weight to train. Return (params, state) from "
                "init, and give the loss function `state` and `training` arguments."
            )


def _dtype(leaf: Any) -> Any:
    return jax.typeof(leaf).dtype


def _on_device(path: Path, leaf: Any) -> Array:
    if not isinstance(leaf, Array | np.ndarray | np.generic | int | float):
        raise ValueError(
            f"init must return arrays only, but {path_name(path)} is a {type(leaf).__name__}. "
            "Split the model first, with eqx.partition or nnx.split."
        )
    # An explicit dtype drops weak types, which would make later levels compile again.
    return jnp.asarray(leaf, _dtype(leaf))
