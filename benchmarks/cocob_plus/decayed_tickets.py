"""The LeNet search of lottery_paper.py, for `cocob_plus` with weight decay."""

from pathlib import Path

import tyro

import cocob_optax
import lottery
from lottery.recipes import get_recipe, load_dataset
from lottery.recipes._report import report


def main(mnist: str = "mnist", out: Path = Path("runs/decayed")) -> None:
    setting = {"steps": 20_000, "fraction": {"*": 0.325, "output": 0.1625}}
    lottery.find_tickets(
        **get_recipe("lenet").arguments(load_dataset(mnist)) | setting,
        optimizer=cocob_optax.cocob_plus(weight_decay=0.1),
        rounds=12,
        trials=3,
        controls=(),
        out=out,
    )
    report([out])


if __name__ == "__main__":
    tyro.cli(main)
