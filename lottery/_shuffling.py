"""The random-mask control: the same count in each layer, and the same structure."""

import jax
import numpy as np
from jax import Array

from cocob_optax._trees import Path, PyTree, leaves_by_path, map_by_path
from lottery._grouping import live_tiles, split_into_tiles, without_dead_tiles
from lottery._structures import NOfM, Structure, Tiling
from lottery._training import seed_from


def shuffled_mask(
    key: Array,
    mask: PyTree,
    layer_axes: dict[Path, int | None],
    structure: Structure | None = None,
    tiles: tuple[Tiling, ...] | None = None,
) -> PyTree:
    rng, masks = np.random.default_rng(seed_from(key)), leaves_by_path(mask)

    def shuffle(path: Path, keep: Array) -> np.ndarray:
        shuffled, axis = np.array(keep), layer_axes.get(path)
        for layer in [shuffled] if axis is None else np.moveaxis(shuffled, axis, 0):
            layer[...] = rng.permutation(layer.ravel()).reshape(layer.shape)
        return shuffled

    if not tiles:
        new = {path: shuffle(path, keep) for path, keep in masks.items()}
    elif isinstance(structure, NOfM):
        new = dict(masks)
        for (path,), tile, _ in tiles:
            runs, axis = split_into_tiles(masks[path], tile), 2 * tile.index(structure.m) + 1
            new[path] = rng.permuted(np.array(runs), axis=axis).reshape(masks[path].shape)
    else:
        live = {path: shuffle(path, keep) for path, keep in live_tiles(masks, tiles).items()}
        new = without_dead_tiles({path: keep | True for path, keep in masks.items()}, live, tiles)
    return map_by_path(
        lambda path, keep: jax.device_put(new[path], keep.sharding if keep.committed else None),
        mask,
    )
