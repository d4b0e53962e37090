"""Prints the tables of docs/benchmarks.md, on JAX's default device. Needs PyTorch."""

from typing import Literal, get_args

import _compact_state
import _conv_step
import _lenet_search
import _optimizer_step
import _pruning
import _waits
import tyro
from _common import print_heading

Part = Literal["step", "prune", "search", "conv", "compact", "waits"]


def main(parts: tuple[Part, ...] = get_args(Part), mnist: str = "mnist") -> None:
    benchmarks = {
        "step": _optimizer_step.main,
        "prune": _pruning.main,
        "search": lambda: _lenet_search.main(mnist),
        "conv": _conv_step.main,
        "compact": _compact_state.main,
        "waits": _waits.main,
    }
    print_heading("jax", "optax", "numpy", "torch")
    for part in parts:
        benchmarks[part]()


if __name__ == "__main__":
    tyro.cli(main)
