"""Where a search keeps finished trainings, and the form in which it keeps their arrays."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from cocob_optax._trees import Path, PyTree, leaves_by_path, map_by_path, path_name
from lottery._results import Result, Weights

# The fields of `Weights`, each as host arrays by path.
HostWeights = dict[str, dict[Path, np.ndarray]]


class Address(NamedTuple):
    trial: int
    level: int
    branch: str


class Store(Protocol):
    def result(self, address: Address) -> Result | None: ...
    def weights(self, address: Address) -> HostWeights: ...
    def save(self, result: Result, weights: HostWeights | None) -> None: ...


class MemoryStore:
    """For a search with no run folder. It uses the host's memory, not the device's."""

    def __init__(self) -> None:
        self._saved: dict[Address, tuple[Result, Any]] = {}

    def result(self, address: Address) -> Result | None:
        return self._saved.get(address, (None, None))[0]

    def weights(self, address: Address) -> HostWeights:
        return self._saved[address][1]

    def save(self, result: Result, weights: HostWeights | None) -> None:
        self._saved[Address(result.trial, result.level, result.branch)] = result, weights


def on_host(x: Any) -> np.ndarray:
    return np.array(jax.random.key_data(x) if _is_key(x) else x)


def to_host(weights: Weights) -> HostWeights:
    return {
        name: {path: on_host(x) for path, x in leaves_by_path(tree).items()}
        for name, tree in weights._asdict().items()
    }


def template(tree: PyTree) -> PyTree:
    """All that `from_host` needs to know of a tree, without holding its memory."""

    def describe(x: Any) -> jax.ShapeDtypeStruct:
        # Placing an array that was free to move would make jit compile again.
        placed = x.committed if isinstance(x, jax.Array) else hasattr(x, "sharding")
        return jax.ShapeDtypeStruct(
            jnp.shape(x), jax.typeof(x).dtype, sharding=x.sharding if placed else None
        )

    return jax.tree.map(describe, tree)


def from_host(arrays: dict[Path, np.ndarray], like: PyTree) -> PyTree:
    """The arrays on the device, in the containers and with the shardings of a `template`."""

    def place(path: Path, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        array: Any = arrays.get(path)
        if array is not None and _is_key(leaf):
            array = jax.random.wrap_key_data(array, dtype=leaf.dtype)
        if array is None or array.shape != leaf.shape:
            found = "no such leaf" if array is None else f"shape {array.shape}"
            raise ValueError(
                f"The model has {path_name(path)} with shape {leaf.shape}, but what was saved "
                f"has {found}. Pass the model that it was saved from."
            )
        return jax.device_put(array, leaf.sharding, may_alias=False)

    for path in arrays.keys() - leaves_by_path(like).keys():
        raise ValueError(
            f"What was saved has {path_name(path)}, but the model does not. "
            "Pass the model that it was saved from."
        )
    return map_by_path(place, like)


def mask_template(params_like: PyTree, masks: dict[Path, np.ndarray]) -> PyTree:
    return map_by_path(lambda path, leaf: leaf if path in masks else None, params_like)


def weights_from_host(host: HostWeights, params_like: PyTree, state_like: PyTree) -> Weights:
    mask_like = mask_template(params_like, host["mask"])
    likes = Weights(mask_like, params_like, state_like, params_like, state_like)
    return Weights(*(from_host(host[name], like) for name, like in likes._asdict().items()))


def nested(arrays: dict[Path, Any]) -> PyTree:
    if not arrays or () in arrays:
        return arrays.get(())
    heads = dict.fromkeys(path[0] for path in arrays)
    return {head: nested({p[1:]: x for p, x in arrays.items() if p[0] == head}) for head in heads}


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)
