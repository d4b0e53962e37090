"""What is pruned as one: units, slices, blocks, or weights within an N:M pattern."""

from dataclasses import dataclass
from typing import NamedTuple

from jax import Array

from cocob_optax._trees import Path, PyTree, path_name
from lottery._chains import Chain, input_axis, links, output_axis
from lottery._masks import as_names

_MAX_M = 32


@dataclass(frozen=True, init=False)
class Units:
    """Whole units and filters, with the weights that read them, so that `shrink` can drop them.

    Each chain names layers in the order of the data, with any BatchNorm between them. Its last
    layer keeps its outputs. Layers that share their units make one step:

        Units(["conv", "norm", "dense", "output"])
        Units([("mlp/gate", "mlp/up"), "mlp/down"], ["block/first", "block/norm", "block/second"])
    """

    chains: tuple[Chain, ...]

    def __init__(self, *chains: Chain) -> None:
        if not chains or any(isinstance(chain, str) for chain in chains):
            raise ValueError('Units takes lists of layers, as in Units(["hidden", "output"]).')
        steps = tuple(tuple(tuple(as_names(step)) for step in chain) for chain in chains)
        object.__setattr__(self, "chains", steps)


@dataclass(frozen=True)
class Slices:
    """Whole slices along an axis of every prunable leaf: by default its output axis."""

    axis: int | None = None


@dataclass(frozen=True)
class Blocks:
    """Tiles of so many inputs by so many outputs."""

    inputs: int
    outputs: int

    def __post_init__(self) -> None:
        if not all(isinstance(size, int) and size > 0 for size in (self.inputs, self.outputs)):
            raise ValueError(f"{self} needs two positive whole numbers, as in Blocks(4, 4).")


@dataclass(frozen=True)
class NOfM:
    """Single weights, sparing the `n` largest of each `m` consecutive inputs.

    Removing `1 - n / m` of a dense network, at once or in rounds, leaves exactly that pattern.
    """

    n: int = 2
    m: int = 4

    def __post_init__(self) -> None:
        if not (isinstance(self.n + self.m, int) and 0 < self.n < self.m <= _MAX_M):
            raise ValueError(f"{self} needs whole numbers with 0 < n < m <= {_MAX_M}.")


Structure = Units | Slices | Blocks | NOfM


class Tiling(NamedTuple):
    """Kernels cut into the same tiles, and the kernels that read those tiles' outputs."""

    paths: tuple[Path, ...]
    tile: tuple[int, ...]
    readers: tuple[Path, ...] = ()


def tilings(
    structure: Structure,
    params: PyTree,
    masks: dict[Path, Array],
    layer_axes: dict[Path, int | None],
) -> tuple[Tiling, ...]:
    """How a structure cuts up this model, or an error that names the leaf it does not fit."""
    if not isinstance(structure, Structure):
        raise ValueError(
            f"structure is {structure!r}. Pass lottery.Units(...), Slices(), Blocks(4, 4) or "
            "NOfM(2, 4)."
        )
    if not isinstance(structure, Units):
        return tuple(
            Tiling((path,), _tile(structure, path, keep.shape, layer_axes[path]))
            for path, keep in masks.items()
        )
    found = links(structure.chains, params, masks)
    for path in (path for link in found for path in link.makers + link.readers):
        if layer_axes[path] is not None:
            raise ValueError(f"{path_name(path)} stacks layers, which Units cannot. Use Slices().")
    return tuple(
        Tiling(x.makers, _tile(Slices(), x.makers[0], masks[x.makers[0]].shape, None), x.readers)
        for x in found
    )


def _tile(
    structure: Slices | Blocks | NOfM, path: Path, shape: tuple[int, ...], layer_axis: int | None
) -> tuple[int, ...]:
    own = [axis for axis in range(len(shape)) if axis != layer_axis]

    def misfit(reason: str) -> ValueError:
        return ValueError(
            f"{path_name(path)} has shape {shape}, which does not fit {structure}: {reason}. "
            "Leave it out with `exclude`, or choose another structure."
        )

    if len(own) < 2:
        raise misfit("it is not a matrix")
    inputs, outputs = (own[find(path, len(own))] for find in (input_axis, output_axis))
    match structure:
        case Slices(axis):
            axis = outputs if axis is None else axis + len(shape) * (axis < 0)
            if axis not in own:
                raise misfit("a layer has no such axis")
            sizes = {other: shape[other] for other in own if other != axis}
        case Blocks():
            sizes = {inputs: structure.inputs, outputs: structure.outputs}
        case NOfM():
            sizes = {inputs: structure.m}
    for axis, size in sizes.items():
        if shape[axis] % size:
            raise misfit(f"its {shape[axis]} along axis {axis} are not a multiple of {size}")
    return tuple(sizes.get(axis, 1) for axis in range(len(shape)))
