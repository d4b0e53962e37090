"""What a user waits for besides training: imports, compilation, saving, resuming, reports."""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
from _common import print_race, race

import cocob_optax
import lottery


def python(code: str):
    return lambda: subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def command(*arguments: str):
    return python(f"from lottery.recipes._command import main; main({list(arguments)})")


def once(work: str, contenders: dict) -> None:
    print_race(work, race(contenders, repeats=1, warm_up=False))


def first_calls() -> None:
    """On 500 layers of four shapes, with their biases."""
    rng, sizes = np.random.default_rng(0), [64, 64, 128, 256] * 125
    params = jax.device_put(
        [
            {"kernel": rng.standard_normal((a, b), np.float32), "bias": np.zeros(b, np.float32)}
            for a, b in zip(sizes, np.roll(sizes, 1), strict=True)
        ]
    )

    def compiler(tx: optax.GradientTransformation):
        state = jax.eval_shape(tx.init, params)
        return lambda: jax.jit(tx.update, donate_argnums=1).lower(params, state, params).compile()

    once(
        "first `prune`, 1,000 leaves",
        {"prune": lambda: lottery.prune(params, lottery.full_mask(params), 0.2)},
    )
    once(
        "compiling a `cocob` step, 1,000 leaves",
        {
            "cocob": compiler(cocob_optax.cocob()),
            "optax.contrib.cocob": compiler(optax.contrib.cocob()),
        },
    )
    once(
        "compiling a `cocob_plus` step, 1,000 leaves",
        {"cocob_plus": compiler(cocob_optax.cocob_plus()), "Adam": compiler(optax.adam(1e-3))},
    )


def main() -> None:
    imports = {name: python(name) for name in ("import lottery", "import optax")}
    print_race("`import lottery`", race(imports, repeats=3))
    print_race("`lottery --help`", race({"help": command("--help")}, repeats=3))
    with tempfile.TemporaryDirectory() as folder:
        out = str(Path(folder, "run"))
        once("`lottery run`: 31 trainings on digits", {"run": command("run", "--out", out)})
        once("resuming it, with nothing left to do", {"run": command("run", "--out", out)})
        once("`lottery report` on it", {"report": command("report", out)})
    first_calls()
