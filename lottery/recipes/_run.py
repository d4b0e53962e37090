"""`lottery run`."""

import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import tyro

from lottery._find_tickets import find_tickets
from lottery._pruning import Scope, by_name
from lottery._settings import Control, Method
from lottery._structures import Blocks, NOfM, Structure
from lottery.recipes._data import load_dataset
from lottery.recipes._progress import progress_bars
from lottery.recipes._recipes import Recipe, get_recipe
from lottery.recipes._report import report

_DIGITS_STEPS = 2000  # its 1,150 training images are learnt long before the paper's steps are up
_ROUNDS = 15


def run(
    recipe: tyro.conf.Positional[str] = "lenet",
    data: str | None = None,
    optimizer: str = "cocob_plus",
    learning_rate: float | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    eval_every: int = 100,
    width: float = 1.0,
    method: Method = "reset",
    rewind_step: int = 0,
    score: str = "magnitude",
    scope: Scope | None = None,
    units: bool = False,
    blocks: tuple[int, int] | None = None,
    n_of_m: tuple[int, int] | None = None,
    fraction: float | None = None,
    layer_fractions: dict[str, float] | None = None,
    exclude: tuple[str, ...] = (),
    rounds: int | None = None,
    sparsity: float | None = None,
    stop_below_dense: bool = False,
    metric: Literal["accuracy", "loss"] = "accuracy",
    tolerance: float = 0.0,
    controls: tuple[Control, ...] = ("reinit",),
    control_levels: tuple[int, ...] | None = None,
    trials: int = 1,
    seed: int = 0,
    out: Path | None = None,
) -> None:
    """Search for winning tickets. The same command resumes a run that was cut short.

    Args:
        recipe: lenet, conv2, conv4, conv6, resnet20, or your own Recipe as module:name.
        data: digits, mnist, fashion-mnist, cifar10, a folder or an .npz. By default digits for
            lenet and cifar10 for the others.
        optimizer: cocob_plus, cocob, adam or sgd.
        learning_rate: For adam and sgd. By default the paper's.
        steps: For each training. By default the paper's, or 2000 on digits.
        batch_size: By default the paper's.
        eval_every: Steps between validations.
        width: Scales the number of units and filters.
        method: How each round starts.
        rewind_step: Rewind to this step, not to the start.
        score: magnitude, random, snip, synflow, or your own function as module:name.
        scope: Rank all layers together, or each by itself. By default the paper's.
        units: Prune whole units and filters, so that the network can be shrunk.
        blocks: Prune tiles of so many inputs by so many outputs, as in: 4 4
        n_of_m: Prune until n of each m consecutive inputs are left, as in: 2 4
        fraction: The share of survivors that a round removes. By default the paper's.
        layer_fractions: Other shares for some layers, as in: output 0.1 dense/0 0.3
        exclude: Layers to leave unpruned, as in: output conv/0
        rounds: The last level. 15 if nothing else would stop the search.
        sparsity: Stop once this share of the weights is pruned.
        stop_below_dense: Stop at the first ticket that does not match the dense network.
        metric: What a ticket must match on validation data.
        tolerance: How much worse still counts as a match. 0.001 is a tenth of a point.
        controls: The controls to train. Give the flag alone for none.
        control_levels: The levels that get controls. By default all.
        trials: Repeats, each with its own seed.
        seed: The same seed gives the same results.
        out: The run folder. By default runs/RECIPE-DATA-OPTIMIZER.
    """
    chosen: Recipe = _imported(recipe, Recipe) if ":" in recipe else get_recipe(recipe)
    data = data or chosen.data
    if steps is None:
        steps = min(chosen.steps, _DIGITS_STEPS) if data == "digits" else chosen.steps
    tx = chosen.optimizer(optimizer, steps, learning_rate)
    structure = _structure(chosen, units, blocks, n_of_m)
    scope = scope or ("layer" if layer_fractions else chosen.scope)
    layer_fractions = layer_fractions or {}
    fraction = layer_fractions.get("*", fraction)
    fractions = by_name(chosen.fraction if fraction is None else fraction) | layer_fractions
    if scope == "global" and not layer_fractions:
        fractions = max(fractions.values())
    if rounds is None and sparsity is None and not stop_below_dense:
        rounds = _ROUNDS
    out = out or Path("runs", f"{recipe.replace(':', '-')}-{Path(data).resolve().stem}-{optimizer}")

    arguments = chosen.arguments(load_dataset(data), width=width) | {
        "steps": steps,
        "batch_size": chosen.batch_size if batch_size is None else batch_size,
        "scope": scope,
        "fraction": fractions,
        "exclude": (*chosen.exclude, *exclude),
    }
    with progress_bars(steps) as on_progress:
        find_tickets(
            **arguments,
            optimizer=tx,
            structure=structure,
            eval_every=eval_every,
            method=method,
            rewind_step=rewind_step,
            score=_imported(score, Callable) if ":" in score else score,  # pyright: ignore
            rounds=rounds,
            sparsity=sparsity,
            stop_below_dense=stop_below_dense,
            metric=metric,
            tolerance=tolerance,
            controls=controls,
            control_levels=control_levels,
            trials=trials,
            seed=seed,
            devices=jax.local_devices(),
            out=out,
            tags={
                "recipe": recipe,
                "width": width,
                "optimizer": optimizer,
                "learning_rate": chosen.learning_rate(optimizer, learning_rate),
            },
            on_progress=on_progress,
        )
    report([out])


def _structure(
    recipe: Recipe, units: bool, blocks: tuple[int, int] | None, n_of_m: tuple[int, int] | None
) -> Structure | None:
    if units + bool(blocks) + bool(n_of_m) > 1:
        raise ValueError("Choose one of --units, --blocks and --n-of-m.")
    if units and recipe.units is None:
        raise ValueError("--units needs a recipe that says which layers feed which, in `units`.")
    return recipe.units if units else Blocks(*blocks) if blocks else n_of_m and NOfM(*n_of_m)


def _imported(name: str, kind: Any) -> Any:
    sys.path.append(str(Path.cwd()))  # an installed command does not look there by itself
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Could not import {name}: {error}. Write it as module:name.") from error
    if not isinstance(found, kind):
        raise ValueError(f"{name} must be a {kind.__name__}, but is a {type(found).__name__}.")
    return found
