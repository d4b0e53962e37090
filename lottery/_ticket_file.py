"""A ticket as one safetensors file: the survivors and the packed mask.

docs/ticket-files.md gives the format.
"""

import functools
import json
import math
import os
import uuid
import zlib
from pathlib import Path as FilePath
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy import safetensors.numpy

from cocob_optax._trees import Path, PyTree, leaves_by_path, map_by_path, path_name
from lottery._files import write_atomically
from lottery._masks import matched_masks
from lottery._placement import mask_template, nested, placed_like, raw, template

FORMAT, VERSION = "lottery-ticket", "1"

type Arrays = dict[Path, np.ndarray]


def save_ticket(
    path: str | os.PathLike, params: PyTree, mask: PyTree, state: PyTree = None
) -> None:
    """Writes the surviving weights, the mask and any BatchNorm statistics. Replaces the file."""
    masks = matched_masks(params, mask)
    leaves, tensors = [], {}
    for tree, arrays in {"params": params, "state": state}.items():
        for at, leaf in leaves_by_path(_arrays_only(arrays)).items():
            if not getattr(leaf, "is_fully_addressable", True):
                raise ValueError(
                    f"{path_name(at)} lies on several hosts, and a ticket file is written by one. "
                    "Use `lottery export` on the run folder, or gather the weights first."
                )
            array, pruned = np.asarray(raw(leaf)), tree == "params" and at in masks
            if not _is_numeric(array.dtype):
                raise ValueError(f"{path_name(at)} has dtype {array.dtype}, which is not numeric.")
            entry = {"tree": tree, "path": at, "dtype": array.dtype.name, "shape": array.shape}
            values = array.astype(array.dtype.name, copy=False).ravel()
            if pruned:
                keep = np.asarray(masks[at]).ravel()
                tensors[f"mask_{len(leaves)}"], values = np.packbits(keep), values[keep]
            tensors[f"values_{len(leaves)}"] = values.view(np.uint8)
            leaves.append(entry)
    listing = json.dumps(leaves, separators=(",", ":"))
    metadata = {"format": FORMAT, "version": VERSION, "leaves": listing}
    metadata["crc32"] = _checksum(listing, tensors)
    file = FilePath(path).expanduser()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, safetensors.numpy.save(tensors, metadata), f".{uuid.uuid4().hex}")
    except OSError as error:
        raise OSError(f"Could not write {file}: {error.strerror}. It is as it was.") from error


def load_ticket(path: str | os.PathLike, like: PyTree = None) -> tuple[PyTree, PyTree]:
    """The weights, pruned ones zero, and the mask.

    Args:
        path: A file from `save_ticket` or `lottery export`.
        like: Parameters of the same model, whose containers and shardings the arrays take.
            Without it they come as nested dicts.
    """
    params, masks = _read(path, "params")
    like = nested(params) if like is None else like
    return _placed(path, params, like), _placed(path, masks, mask_template(like, masks))


def load_ticket_state(path: str | os.PathLike, like: PyTree = None) -> PyTree:
    """The state that was saved with the ticket, or None. `like` is as in `load_ticket`."""
    state, _ = _read(path, "state")
    return _placed(path, state, (nested(state) if state else None) if like is None else like)


def _is_number(leaf: Any) -> bool:
    return type(leaf) in (bool, int, float)


def _arrays_only(tree: PyTree) -> PyTree:
    """Functions and the like, as in an Equinox model, stay in the code."""
    return jax.tree.map(
        lambda leaf: leaf if hasattr(leaf, "dtype") or _is_number(leaf) else None, tree
    )


def _placed(file: Any, arrays: Arrays, like: PyTree) -> PyTree:
    try:
        with np.errstate(over="ignore", invalid="ignore"):  # rounded copies are dropped below
            placed = leaves_by_path(placed_like(arrays, template(_arrays_only(like))))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file} is not for this model. {error}") from None

    def exact(path: Path, leaf: Any) -> Any:
        if _is_number(leaf):
            return arrays[path].item()
        # Outside its 64-bit mode JAX would round such an array, so it stays with NumPy.
        rounds = (
            path in arrays
            and jax.dtypes.canonicalize_dtype(arrays[path].dtype) != arrays[path].dtype
        )
        return arrays[path] if rounds else placed.get(path, leaf)

    return map_by_path(exact, like)


def _read(path: str | os.PathLike, tree: str) -> tuple[Arrays, Arrays]:
    file = FilePath(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"{file} is not a file. Pass one that save_ticket wrote.")
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            metadata = opened.metadata() or {}
            _check_version(file, metadata)
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
        if metadata["crc32"] != _checksum(metadata["leaves"], tensors):
            raise ValueError("its checksum is wrong")
        return _unpacked(json.loads(metadata["leaves"]), tensors, tree)
    except _NotOurs:
        raise
    except Exception as error:  # the header is outside input, and may hold anything
        raise ValueError(
            f"{file} is cut short, damaged or not a ticket file ({error}). Copy or export it again."
        ) from error


class _NotOurs(ValueError):
    pass


def _check_version(file: FilePath, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise _NotOurs(
            f"{file} is a safetensors file, but not a ticket. Pass one that save_ticket wrote."
        )
    if (version := metadata.get("version")) != VERSION:
        raise _NotOurs(
            f"{file} has version {version!r} of the ticket format, and this release reads version "
            f"{VERSION}. Upgrade cocob-optax."
        )


def _unpacked(
    leaves: list[dict], tensors: dict[str, np.ndarray], tree: str
) -> tuple[Arrays, Arrays]:
    """Every size is checked against bytes that the file really has, before it is allocated."""
    arrays, masks = {}, {}
    for i, leaf in enumerate(leaves):
        if leaf["tree"] != tree:
            continue
        path, shape, dtype = tuple(map(str, leaf["path"])), leaf["shape"], jnp.dtype(leaf["dtype"])
        if not _is_numeric(dtype) or not all(type(n) is int and n >= 0 for n in shape):
            raise ValueError(f"{path_name(path)} claims dtype {dtype} and shape {shape}")
        size, values, bits = math.prod(shape), tensors[f"values_{i}"], tensors.get(f"mask_{i}")
        held = values.nbytes // dtype.itemsize if bits is None else 8 * bits.size
        if not size <= held < size + (1 if bits is None else 8):
            raise ValueError(f"{path_name(path)} claims {size:,} weights, and has {held:,}")
        arrays[path] = values = values.view(dtype)
        if bits is not None:
            keep = masks[path] = np.unpackbits(bits, count=size).view(bool).reshape(shape)
            arrays[path] = np.zeros(shape, dtype)
            arrays[path][keep] = values.reshape(np.count_nonzero(keep))
        arrays[path] = arrays[path].reshape(shape)
    return arrays, masks


def _is_numeric(dtype: np.dtype) -> bool:
    return dtype == np.bool_ or jnp.issubdtype(dtype, jnp.number)


def _checksum(listing: str, tensors: dict[str, np.ndarray]) -> str:
    parts = (part for name in sorted(tensors) for part in (name.encode(), tensors[name].data))
    total = functools.reduce(
        lambda crc, part: zlib.crc32(part, crc), parts, zlib.crc32(listing.encode())
    )
    return f"{total:08x}"
