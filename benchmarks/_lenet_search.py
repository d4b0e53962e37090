"""A whole LeNet search with its reinitialised control, beside a PyTorch loop.

Both sides take the same steps and make the same evaluations. Our time includes tracing and
compiling, each repeat. Neither side's includes imports or reading the data.
"""

import copy
import functools
from typing import Any

import jax
import numpy as np
import optax
import torch
import torch.nn.utils.prune as torch_prune
from _common import print_race, race
from _torch import DEVICE
from torch import nn

import cocob_optax
import lottery
from lottery.recipes import get_recipe, load_dataset

RATE, BATCH_SIZE, EVAL_EVERY = 1.2e-3, 60, 100
_PEER = "PyTorch, fused Adam"


def our_search(
    arguments: dict[str, Any], optimizer: optax.GradientTransformation, rounds: int
) -> float:
    jax.clear_caches()
    levels = lottery.find_tickets(**arguments, optimizer=optimizer, rounds=rounds)
    return levels[-1].metrics["early_stop_test_accuracy"]


def torch_lenet() -> nn.Sequential:
    model = nn.Sequential(
        nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10)
    )
    for layer in model[::2]:
        nn.init.xavier_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
    return model.to(DEVICE)


def torch_train(model: nn.Sequential, splits: list, steps: int) -> float:
    (inputs, labels), validation, test = splits

    @torch.no_grad()
    def evaluate(split: tuple) -> tuple[float, float]:
        logits = model(split[0])
        accuracy = (logits.argmax(1) == split[1]).float().mean()
        return nn.functional.cross_entropy(logits, split[1]).item(), accuracy.item()

    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    per_epoch, best_loss, best = len(labels) // BATCH_SIZE, np.inf, {}
    for step in range(steps):
        if step % per_epoch == 0:
            batches = torch.randperm(len(labels), device=DEVICE).split(BATCH_SIZE)
        batch = batches[step % per_epoch]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()
        if (step + 1) % EVAL_EVERY == 0 and (loss := evaluate(validation)[0]) < best_loss:
            best_loss, best = loss, copy.deepcopy(model.state_dict())
    last = copy.deepcopy(model.state_dict())
    model.load_state_dict(best)
    accuracy = evaluate(test)[1]
    model.load_state_dict(last)
    evaluate(test)
    return accuracy


def torch_search(splits: list, steps: int, rounds: int) -> float:
    def with_masks(model: nn.Sequential, masks: list) -> nn.Sequential:
        for layer, mask in zip(model[::2], masks, strict=True):
            torch_prune.custom_from_mask(layer, "weight", mask)
        return model

    torch.manual_seed(0)
    initial = torch_lenet()
    model = copy.deepcopy(initial)
    accuracy = torch_train(model, splits, steps)
    for _ in range(rounds):
        for layer, fraction in zip(model[::2], (0.2, 0.2, 0.1), strict=True):
            torch_prune.l1_unstructured(layer, "weight", fraction)
        masks = [layer.weight_mask for layer in model[::2]]
        model = with_masks(copy.deepcopy(initial), masks)
        accuracy = torch_train(model, splits, steps)
        torch_train(with_masks(torch_lenet(), masks), splits, steps)
    return accuracy


def main(data: str, steps: int = 4000, rounds: int = 3, repeats: int = 2) -> None:
    arguments = get_recipe("lenet").arguments(load_dataset(data)) | {"steps": steps}
    splits = [
        (torch.from_numpy(x).flatten(1).to(DEVICE), torch.from_numpy(y).long().to(DEVICE))
        for x, y in (arguments[f"{name}_data"] for name in ("train", "validation", "test"))
    ]
    optimizers = {"Adam": optax.adam(RATE), "`cocob`": cocob_optax.cocob()}
    searches = {
        k: functools.partial(our_search, arguments, x, rounds) for k, x in optimizers.items()
    }
    searches[_PEER] = functools.partial(torch_search, splits, steps, rounds)

    def checked(name: str) -> None:
        if (accuracy := searches[name]()) < 0.97:
            raise ValueError(f"The last ticket with {name} reached only {accuracy:.2%}.")

    times = race(
        {name: functools.partial(checked, name) for name in searches}, repeats, warm_up=False
    )
    for name in optimizers:
        work = f"LeNet search with {name}, {1 + 2 * rounds} trainings of {steps:,} steps"
        print_race(work, {name: times[name], _PEER: times[_PEER]})
