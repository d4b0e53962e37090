"""One round of global magnitude pruning, beside a NumPy sort and torch.nn.utils.prune."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.utils.prune as torch_prune
from _common import print_machine, print_race, race

import lottery

FRACTION = 0.2
MODELS = {
    "25M weights in 6 leaves": [(2048, 2048)] * 6,
    "28M in 16 leaves, as in a transformer": [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
    * 4,
    "LeNet, 266K": [(784, 300), (300, 100), (100, 10)],
}


def numpy_prune(weights: list[np.ndarray], masks: list[np.ndarray]) -> list[np.ndarray]:
    """Sorts the survivors and cuts at a threshold, as OpenLTH does. Ties make it inexact."""
    sizes = [np.abs(w) for w in weights]
    survivors = np.concatenate([size[mask] for size, mask in zip(sizes, masks, strict=True)])
    survivors.sort()
    threshold = survivors[round(FRACTION * survivors.size)]
    return [mask & (size >= threshold) for size, mask in zip(sizes, masks, strict=True)]


def pytorch_prune(weights: list[np.ndarray]) -> None:
    layers = [torch.nn.Module() for _ in weights]
    for layer, w in zip(layers, weights, strict=True):
        layer.weight = torch.nn.Parameter(torch.from_numpy(w))
    targets = [(layer, "weight") for layer in layers]
    torch_prune.global_unstructured(targets, torch_prune.L1Unstructured, amount=FRACTION)


def compare(model: str, shapes: list[tuple[int, int]]) -> None:
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal(shape, np.float32) * shape[0] ** -0.5 for shape in shapes]
    masks = [np.ones(shape, bool) for shape in shapes]
    params = [{"kernel": jnp.asarray(w)} for w in weights]
    mask = lottery.full_mask(params)
    contenders = {
        "lottery.prune": lambda: jax.block_until_ready(lottery.prune(params, mask, FRACTION)),
        "NumPy sort": lambda: numpy_prune(weights, masks),
        "torch.nn.utils.prune": lambda: pytorch_prune(weights),
    }
    first = race({"first": contenders["lottery.prune"]}, repeats=1, warm_up=False)["first"][0]
    print_race(
        f"{model} (our first call, which compiles: {first:.1f} s)", race(contenders, repeats=7)
    )


if __name__ == "__main__":
    print_machine("jax", "numpy", "torch")
    for model, shapes in MODELS.items():
        compare(model, shapes)
