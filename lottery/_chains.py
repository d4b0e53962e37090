"""Which layers feed which, so that a unit can be removed from all that touch it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from cocob_optax._trees import Path, PyTree, leaves_by_path, outputs_first, path_name
from lottery._masks import as_names, check_names, covers

type Chain = Sequence[str | Sequence[str]]


class Link(NamedTuple):
    """A set of units: the kernels that make them, and the kernels that read them."""

    makers: tuple[Path, ...]
    readers: tuple[Path, ...]
    modules: tuple[str, ...]  # the makers' and the norms', whose leaves have a part for each unit
    width: int


def output_axis(path: Path, ndim: int) -> int:
    return 0 if outputs_first(path) else ndim - 1


def input_axis(path: Path, ndim: int) -> int:
    if outputs_first(path):
        return 1
    has_heads = ndim > 2 and path[-2:-1] in (("query",), ("key",), ("value",))
    return ndim - 2 - has_heads


def unit_of_each_input(path: Path, shape: tuple[int, ...], width: int) -> np.ndarray:
    """After a flatten, Flax's channels vary fastest, and Equinox's slowest."""
    inputs = np.arange(shape[input_axis(path, len(shape))])
    return inputs // (len(inputs) // width) if outputs_first(path) else inputs % width


def along(vector: Array, axis: int, ndim: int) -> Array:
    return jnp.expand_dims(vector, [other for other in range(ndim) if other != axis])


def links(chains: Sequence[Chain], params: PyTree, masks: dict[Path, Array]) -> list[Link]:
    found = [link for chain in chains for link in _chain_links(chain, params, masks)]
    for role in ("makers", "readers"):
        paths = [path for link in found for path in getattr(link, role)]
        for path in (path for path in paths if paths.count(path) > 1):
            raise ValueError(
                f"{path_name(path)} has the same place in two chains. Write layers that share "
                'their units as one step, such as ("gate", "up").'
            )
    return found


def _chain_links(chain: Chain, params: PyTree, masks: dict[Path, Array]) -> Iterator[Link]:
    steps = [tuple(as_names(step)) for step in chain]
    check_names("A chain", (name for step in steps for name in step), params)
    kernels = [
        tuple(path for path in masks if any(covers(name, path) for name in step)) for step in steps
    ]
    layers = [i for i, paths in enumerate(kernels) if paths]
    if len(layers) < 2 or (layers[0], layers[-1]) != (0, len(steps) - 1):
        raise ValueError(
            f"The chain {list(chain)} must start with one layer and end with another, both in "
            'the mask, as in ["conv", "norm", "output"].'
        )
    for i in layers:
        if len(kernels[i]) != len(steps[i]):
            raise ValueError(
                f"{', '.join(steps[i])} holds {len(kernels[i])} kernels. Name each layer by itself."
            )
    for start, end in itertools.pairwise(layers):
        first = kernels[start][0]
        width = masks[first].shape[output_axis(first, masks[first].ndim)]
        link = Link(kernels[start], kernels[end], sum(steps[start:end], ()), width)
        _check_shapes(link, params, masks)
        yield link


def _check_shapes(link: Link, params: PyTree, masks: dict[Path, Array]) -> None:
    maker = masks[link.makers[0]].shape
    for path, leaf in leaves_by_path(params).items():
        shape: tuple[int, ...] = tuple(getattr(leaf, "shape", ()))
        if path in link.makers:
            fits = shape == maker
        elif path in link.readers:
            inputs = shape[input_axis(path, len(shape))]
            flattened = len(shape) == 2 < len(maker) and inputs % link.width == 0
            fits = flattened or inputs == link.width
        else:
            shared = np.prod(shape) == 1 or not any(covers(name, path) for name in link.modules)
            fits = shared or (*shape[:1], np.prod(shape)) == (link.width, link.width)
        if not fits:
            raise ValueError(
                f"{path_name(path)} has shape {shape}, which does not fit the {link.width} units "
                f"of {path_name(link.makers[0])}. A chain lists plain dense and convolution "
                "layers that are in the mask, in the order of the data, and any BatchNorm between."
            )
