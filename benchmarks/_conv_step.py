"""A Conv-2 training step under masks, beside the same without them and beside PyTorch's."""

import jax
import numpy as np
import optax
import torch
import torch.nn.utils.prune as torch_prune
from _common import print_race, race
from _optimizer_step import STEPS, repeated
from _torch import DEVICE, wait
from torch import nn

import lottery
from lottery.recipes import Dataset, Examples, get_recipe


def torch_stepper(batch: Examples):
    model = nn.Sequential(
        *(nn.Conv2d(3, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64 * 16 * 16, 256), nn.ReLU()),
        *(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)),
    ).to(DEVICE, memory_format=torch.channels_last)
    for layer in (layer for layer in model if hasattr(layer, "weight")):
        torch_prune.custom_from_mask(layer, "weight", torch.rand_like(layer.weight) < 0.5)
    optimizer = torch.optim.Adam(model.parameters(), 2e-4, fused=True)
    inputs = torch.from_numpy(batch.inputs).to(DEVICE).permute(0, 3, 1, 2)
    labels = torch.from_numpy(batch.labels).to(DEVICE)

    def run() -> None:
        for _ in range(STEPS):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        wait()

    return run


def main() -> None:
    rng = np.random.default_rng(0)
    batch = Examples(rng.standard_normal((60, 32, 32, 3), np.float32), np.arange(60) % 10)
    problem = get_recipe("conv2").arguments(Dataset(batch, batch, batch))
    params, state = problem["init"](key := jax.random.key(0))

    def stepper(tx: optax.GradientTransformation):
        def step(carry: tuple, batch: Examples) -> tuple:
            grads = jax.grad(lambda p: problem["loss"](p, batch, state, key, True)[0])(carry[0])
            updates, opt_state = tx.update(grads, carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), opt_state

        return repeated(step, (params, tx.init(params)), jax.device_put(batch))[0]

    adam, mask = optax.adam(2e-4), lottery.prune(params, lottery.full_mask(params), 0.5)
    runs = {
        "masked": stepper(lottery.masked(adam, mask)),
        "ours without masks": stepper(adam),
        "PyTorch, fused Adam": torch_stepper(batch),
    }
    print_race("Conv-2 step with masks, batch 60", race(runs, repeats=9), STEPS)
