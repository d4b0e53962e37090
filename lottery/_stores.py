"""Where a search keeps finished trainings, and the form in which it keeps their arrays."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from cocob_optax._trees import Path, PyTree, leaves_by_path
from lottery._placement import is_spread, mask_template, placed_like, raw
from lottery._results import Result, Weights

# The fields of `Weights`, each as arrays by path. Keys are stored as their raw data.
type Saved = dict[str, dict[Path, Any]]
type Like = tuple[PyTree, PyTree]  # templates of the parameters and the state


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


def to_saved(weights: Weights) -> Saved:
    """Sharded arrays stay where they are."""
    return {
        name: {
            p: raw(x) if is_spread(x) else np.array(raw(x)) for p, x in leaves_by_path(tree).items()
        }
        for name, tree in weights._asdict().items()
    }


def field_templates(like: Like) -> dict[str, PyTree]:
    params, state = like
    return Weights(params, params, state, params, state)._asdict()


def restored(saved: Saved, like: Like) -> Weights:
    likes = field_templates(like) | {"mask": mask_template(like[0], saved["mask"])}
    return Weights(*(placed_like(saved[name], like) for name, like in likes.items()))
