"""The leaves of a model as one row of layers, for functions that treat each layer alike."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Many small leaves of one shape are stacked, so that they compile once. That takes a copy.
_MOST_WEIGHTS_TO_STACK = 2**18
_FEWEST_LEAVES_TO_STACK = 8


class _Part(NamedTuple):
    score: Array
    mask: Array
    axis: int | None  # along which it stacks layers
    leaves: list[int]
    layers: np.ndarray


def depth(leaf: Any, layer_axis: int | None) -> int:
    return 1 if layer_axis is None else leaf.shape[layer_axis]


class Layers:
    def __init__(self, scores: list[Array], masks: list[Array], axes: tuple[int | None, ...]):
        starts = np.cumsum([0, *map(depth, scores, axes, strict=True)])
        alike = defaultdict(list)
        for i, (score, axis) in enumerate(zip(scores, axes, strict=True)):
            small = score.size <= _MOST_WEIGHTS_TO_STACK and jax.typeof(score).sharding.mesh.empty
            alike[(score.shape, score.dtype) if small and axis is None else i].append(i)
        self._parts: list[_Part] = []
        for leaves in alike.values():
            if len(leaves) >= _FEWEST_LEAVES_TO_STACK:
                stacks = (jnp.stack([arrays[i] for i in leaves]) for arrays in (scores, masks))
                self._parts.append(_Part(next(stacks), next(stacks), 0, leaves, starts[leaves]))
            else:
                self._parts += [
                    _Part(scores[i], masks[i], axes[i], [i], np.arange(*starts[i : i + 2]))
                    for i in leaves
                ]

    def measure(self, function: Callable[..., Any], *per_layer: Array) -> Any:
        """The scalars of `function(score, mask, *its entries of per_layer)`, as vectors."""
        order = np.argsort(np.concatenate([part.layers for part in self._parts]))
        results = (_on_layers(function, part, per_layer, 0) for part in self._parts)
        return jax.tree.map(lambda *parts: jnp.hstack(parts)[order], *results)

    def new_masks(self, function: Callable[..., Array], *per_layer: Array) -> list[Array]:
        """The same for a function that returns a layer's mask. One array a leaf."""
        masks = {}
        for part in self._parts:
            mask = _on_layers(function, part, per_layer, part.axis)
            arrays = jnp.unstack(mask) if len(part.leaves) > 1 else [mask]
            masks |= zip(part.leaves, arrays, strict=True)
        return [masks[i] for i in range(len(masks))]


def _on_layers(function: Callable, part: _Part, per_layer: tuple, out_axis: int | None) -> Any:
    if part.axis is None:
        return function(part.score, part.mask, *(x[int(part.layers[0])] for x in per_layer))
    stacked = jax.vmap(function, (part.axis, part.axis, *[0] * len(per_layer)), out_axis)
    return stacked(part.score, part.mask, *(x[part.layers] for x in per_layer))
