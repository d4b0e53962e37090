"""One round of magnitude pruning, beside a NumPy sort and torch.nn.utils.prune."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.utils.prune as torch_prune
from _common import print_race, race
from _torch import DEVICE, wait

import lottery

FRACTION = 0.2
_MODELS = {
    "266K": [(784, 300), (300, 100), (100, 10)],
    "25M": [(2048, 2048)] * 6,
    "250M": [(2048, 6144), (2048, 2048), (2048, 8192), (8192, 2048)] * 5,
}


def numpy_prune(weights: list[np.ndarray], masks: list[np.ndarray], scope: str) -> list:
    """Sorts the survivors and cuts at a threshold, as OpenLTH does. Ties make it inexact."""
    if scope == "layer":
        return [numpy_prune([w], [mask], "global") for w, mask in zip(weights, masks, strict=True)]
    sizes = [np.abs(w) for w in weights]
    survivors = np.concatenate([size[mask] for size, mask in zip(sizes, masks, strict=True)])
    survivors.sort()
    threshold = survivors[round(FRACTION * survivors.size)]
    return [mask & (size >= threshold) for size, mask in zip(sizes, masks, strict=True)]


def pytorch_prune(weights: list[torch.Tensor], scope: str) -> None:
    layers = [torch.nn.Module() for _ in weights]
    for layer, w in zip(layers, weights, strict=True):
        layer.weight = torch.nn.Parameter(w)
        if scope == "layer":
            torch_prune.l1_unstructured(layer, "weight", FRACTION)
    if scope == "global":
        targets = [(layer, "weight") for layer in layers]
        torch_prune.global_unstructured(targets, torch_prune.L1Unstructured, amount=FRACTION)
    wait()


def compare(model: str, weights: list[np.ndarray], scope: str) -> None:
    masks = [np.ones(w.shape, bool) for w in weights]
    tensors = [torch.from_numpy(w).to(DEVICE) for w in weights]
    params = [{"kernel": jnp.asarray(w)} for w in weights]
    mask = lottery.full_mask(params)
    contenders = {
        "prune": lambda: jax.block_until_ready(lottery.prune(params, mask, FRACTION, scope=scope)),
        "NumPy sort": lambda: numpy_prune(weights, masks, scope),
        "torch.nn.utils.prune": lambda: pytorch_prune(tensors, scope),
    }
    if DEVICE == "cuda":
        del contenders["NumPy sort"]
    repeats = 1 if DEVICE == "cpu" and model == "250M" else 3
    print_race(f"`prune`, {model} weights, {scope}", race(contenders, repeats))


def main() -> None:
    rng = np.random.default_rng(0)
    for model, shapes in _MODELS.items():
        weights = [rng.standard_normal(shape, np.float32) * shape[0] ** -0.5 for shape in shapes]
        for scope in ("global", "layer"):
            compare(model, weights, scope)
