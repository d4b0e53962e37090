"""A training's arrays as an Orbax checkpoint. Each process writes and reads its own shards."""

import glob
from pathlib import Path
from typing import Any

import jax
import numpy as np
lazy import orbax.checkpoint as ocp

from cocob_optax._trees import PyTree, leaves_by_path
from lottery._placement import is_spread
from lottery._stores import Saved


def checkpointer(folder: Path, *, alone: bool = False) -> Any:
    """With `alone`, it waits for no other process."""
    here, options = jax.process_index(), ocp.options.MultiprocessingOptions()
    if alone:
        options = ocp.options.MultiprocessingOptions(primary_host=here, active_processes={here})
    # Orbax globs for its OCDBT files, so a "[" in the path would leave a checkpoint unreadable.
    plain = glob.escape(str(folder)) == str(folder)
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=plain, multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


def write_arrays(folder: Path, saved: Saved) -> dict[str, list]:
    """Returns each field's paths, in the order of its arrays."""
    # Numbered, since a leaf's own name may hold characters that Orbax reserves.
    arrays = {
        f"{name}_{i}": array
        for name, field in saved.items()
        for i, array in enumerate(field.values())
    }
    checkpointer(folder).save(folder / "weights", args=ocp.args.PyTreeSave(arrays), force=True)
    return {name: list(field) for name, field in saved.items()}


def read_arrays(folder: Path, paths: dict[str, list], likes: dict[str, PyTree]) -> Saved:
    keys = {name: {tuple(p): f"{name}_{i}" for i, p in enumerate(paths[name])} for name in paths}
    how = {key: ocp.RestoreArgs(np.ndarray) for field in keys.values() for key in field.values()}
    spread = {
        keys[name][path]: leaf
        for name, like in likes.items()
        for path, leaf in leaves_by_path(like).items()
        if is_spread(leaf) and path in keys[name]
    }
    for leaf in spread.values():
        leaf.sharding.shard_shape(leaf.shape)  # raises if it does not fit, which is no damage
    reader = checkpointer(folder, alone=True)
    try:
        found = reader.metadata(folder / "weights").item_metadata.tree if spread else {}
        for key, leaf in spread.items():
            if found[key].shape[: leaf.ndim] == leaf.shape:  # the caller reports any other shape
                how[key] = ocp.ArrayRestoreArgs(sharding=leaf.sharding)
        arrays = reader.restore(folder / "weights", args=ocp.args.PyTreeRestore(restore_args=how))
    except MemoryError, jax.errors.JaxRuntimeError:
        raise
    except Exception as error:
        raise ValueError(
            f"{folder / 'weights'} is damaged ({root_cause(error)}). Restore it from a "
            f"copy, or delete {folder} and resume the search to train it again."
        ) from error
    return {
        name: {path: arrays[key] for path, key in field.items()} for name, field in keys.items()
    }


def root_cause(error: Exception) -> str:
    """The root of a chain such as "Error writing a: Failed to write b: No space left [details]"."""
    line = str(error).partition("\n")[0]
    return getattr(error, "strerror", None) or line.partition(" [")[0].rpartition(": ")[2] or line
