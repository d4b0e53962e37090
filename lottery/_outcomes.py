"""Checks on what a training function returns, before the search builds on it."""

import re

import jax
import jax.numpy as jnp
import numpy as np

from cocob_optax._trees import PyTree, leaves_by_path, path_name
from lottery._jobs import Job, Trained
from lottery._masks import matched_masks
from lottery._results import Result
from lottery._stores import Address
from lottery._summary import summary


def checked_outcome(
    trained: Trained, job: Job, mask: PyTree, like: tuple[PyTree, PyTree]
) -> Trained:
    if not isinstance(trained, Trained):
        raise ValueError(
            f"The training function returned a {type(trained).__name__}. "
            "Return lottery.Trained(params, state, metrics)."
        )
    _check_shapes((trained.params, trained.state), like)
    if job.keep_step is not None:
        if trained.rewind_point is None:
            raise ValueError(
                f"Late rewinding needs the weights after step {job.keep_step} (job.keep_step). "
                "Return copies of them as Trained(..., rewind_point=(params, state))."
            )
        _check_shapes(trained.rewind_point, like)
    weights = leaves_by_path(trained.params)
    masks = matched_masks(trained.params, mask)
    findings = jax.device_get([_inspect(w, masks.get(path, True)) for path, w in weights.items()])
    for path, (finite, leaked) in zip(weights, findings, strict=True):
        if not finite:
            raise job.diverged(f"{path_name(path)} holds NaN or infinite weights")
        if leaked:
            raise ValueError(
                f"Training in {job} left pruned weights of {path_name(path)} non-zero. "
                "Wrap the optimizer: lottery.masked(optimizer, job.mask)."
            )
    return trained


def to_result(address: Address, mask: PyTree, trained: Trained) -> Result:
    for name in trained.metrics:
        # These become column names, and a spreadsheet would run one that starts with "=".
        if not re.match(r"\w", name) or name in (*Address._fields, "remaining"):
            raise ValueError(
                f"A metric cannot be named {name!r}. Start its name with a letter or digit, and "
                "leave trial, branch, level and remaining to the search."
            )
    counts = summary(mask)
    return Result(
        **address._asdict(),
        remaining=counts.remaining,
        metrics={name: np.asarray(value).item() for name, value in trained.metrics.items()},
        curves={name: np.asarray(values).tolist() for name, values in trained.curves.items()},
        leaves={name: list(count) for name, count in counts.leaves.items()},
    )


def _check_shapes(model: tuple[PyTree, PyTree], like: tuple[PyTree, PyTree]) -> None:
    for name, *trees in zip(("params", "state"), model, like, strict=True):
        got, wanted = ({p: jnp.shape(x) for p, x in leaves_by_path(t).items()} for t in trees)
        for path, _ in got.items() ^ wanted.items():
            raise ValueError(
                f"Training must return {name} shaped as `init` made it, but {path_name(path)} is "
                f"{got.get(path, 'absent')} where it was {wanted.get(path, 'absent')}."
            )


@jax.jit
def _inspect(weights: jax.Array, keep: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.isfinite(weights).all(), jnp.any(~keep & (weights != 0))
