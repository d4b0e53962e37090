"""Where a search keeps finished trainings, and the form in which it keeps their arrays."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from cocob_optax._trees import Path, PyTree, leaves_by_path, map_by_path, path_name
from lottery._results import Result, Weights

# The fields of `Weights`, each as arrays by path. Keys are stored as their raw data.
Saved = dict[str, dict[Path, Any]]
Like = tuple[PyTree, PyTree]  # templates of the parameters and the state


class Address(NamedTuple):
    trial: int
    level: int
    branch: str


class Store(Protocol):
    def result(self, address: Address) -> Result | None: ...
    def weights(self, address: Address, like: Like) -> Weights: ...
    def save(self, result: Result, weights: Weights | None) -> None: ...


class MemoryStore:
    """For a search with no run folder. It uses the host's memory, not the device's."""

    def __init__(self) -> None:
        self._saved: dict[Address, tuple[Result, Any]] = {}

    def result(self, address: Address) -> Result | None:
        return self._saved.get(address, (None, None))[0]

    def weights(self, address: Address, like: Like) -> Weights:
        fetchers = self._saved[address][1]
        return restored(jax.tree.map(lambda fetch: fetch(), fetchers), like)

    def save(self, result: Result, weights: Weights | None) -> None:
        fetchers = weights and jax.tree.map(_parked, to_saved(weights))
        self._saved[Address(result.trial, result.level, result.branch)] = result, fetchers


def _parked(x: Any) -> Callable[[], Any]:
    """Keeps an array on the host: of a sharded one, this process's shards, each once."""
    if isinstance(x, np.ndarray):
        return lambda: x
    distinct = {str(shard.index): shard.data for shard in x.addressable_shards}
    shards = {index: np.array(data) for index, data in distinct.items()}
    return functools.partial(
        jax.make_array_from_callback, x.shape, x.sharding, lambda index: shards[str(index)]
    )


def is_spread(leaf: Any) -> bool:
    return getattr(leaf, "sharding", None) is not None and leaf.sharding.num_devices > 1


def raw(x: Any) -> Any:
    return jax.random.key_data(x) if _is_key(x) else x


def to_saved(weights: Weights) -> Saved:
    """Sharded arrays stay where they are."""
    return {
        name: {
            p: raw(x) if is_spread(x) else np.array(raw(x)) for p, x in leaves_by_path(tree).items()
        }
        for name, tree in weights._asdict().items()
    }


def template(tree: PyTree) -> PyTree:
    """All that `placed_like` needs to know of a tree, without holding its memory."""

    def describe(x: Any) -> jax.ShapeDtypeStruct:
        # Placing an array that was free to move would make jit compile again.
        placed = x.committed if isinstance(x, jax.Array) else hasattr(x, "sharding")
        return jax.ShapeDtypeStruct(
            jnp.shape(x), jax.typeof(x).dtype, sharding=x.sharding if placed else None
        )

    return jax.tree.map(describe, tree)


def placed_like(arrays: dict[Path, Any], like: PyTree) -> PyTree:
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


def mask_template(params_like: PyTree, masks: dict[Path, Any]) -> PyTree:
    return map_by_path(lambda path, leaf: leaf if path in masks else None, params_like)


def field_templates(like: Like) -> dict[str, PyTree]:
    params, state = like
    return Weights(params, params, state, params, state)._asdict()


def restored(saved: Saved, like: Like) -> Weights:
    likes = field_templates(like) | {"mask": mask_template(like[0], saved["mask"])}
    return Weights(*(placed_like(saved[name], like) for name, like in likes.items()))


def nested(arrays: dict[Path, Any]) -> PyTree:
    if not arrays or () in arrays:
        return arrays.get(())
    heads = dict.fromkeys(path[0] for path in arrays)
    return {head: nested({p[1:]: x for p, x in arrays.items() if p[0] == head}) for head in heads}


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)
