"""The paper's Figure 1: COCOB and gradient descent on |x - 10|, from 0."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from _output import exiting_on_bad_input, make_empty_folder
from matplotlib.figure import Figure

from cocob_optax import cocob_bounded

MINIMUM = 10.0
DESCENT_RATES = (0.1, 0.75, 4.0)


def objective(x):
    return abs(x - MINIMUM)


def minimize(tx: optax.GradientTransformation, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The iterates, starting with 0, and the gradient at each."""

    def step(carry, _):
        x, opt_state = carry
        grad = jax.grad(objective)(x)
        update, opt_state = tx.update(grad, opt_state, x)
        return (x + update, opt_state), (x, grad)

    start = jnp.zeros(())
    return jax.device_get(jax.lax.scan(step, (start, tx.init(start)), length=steps)[1])


def effective_rates(iterates: np.ndarray, grads: np.ndarray) -> np.ndarray:
    """After each step, the distance from the start over the root of the squared gradients' sum."""
    return abs(iterates[1:] - iterates[0]) / np.sqrt(np.cumsum(grads[:-1] ** 2))


def plot(iterates: np.ndarray, descents: dict[float, np.ndarray], rates: np.ndarray) -> Figure:
    figure = Figure(figsize=(12, 3.4), dpi=80, layout="constrained")
    betting, descent, effective = figure.subplots(1, 3)
    xs = np.array([0, MINIMUM, max(2 * MINIMUM, iterates.max())])
    for axes, name in [(betting, "COCOB"), (descent, "gradient descent")]:
        axes.plot(xs, objective(xs), color="lightgray")
        axes.set(title=f"{name}, {len(iterates)} iterates", xlabel="x", ylabel="|x - 10|")
    betting.plot(iterates, objective(iterates), "o--", color="black")
    for rate, path in descents.items():
        descent.plot(path, objective(path), "o--", markersize=4, label=f"rate {rate:g}")
    descent.legend()
    effective.plot(np.arange(1, len(rates) + 1), rates, color="black")
    effective.set(title="COCOB's effective learning rate", xlabel="iteration", ylim=(0, 6))
    return figure


def main(steps: int = 200, out: Path = Path("runs/figure1")) -> None:
    """Draws COCOB and gradient descent on |x - 10|, and COCOB's effective learning rate.

    Args:
        steps: Iterations in the third panel. The first two end when COCOB passes the minimum.
        out: A new folder for the plot.
    """
    with exiting_on_bad_input():
        if not 1 <= steps <= 1_000_000:
            raise ValueError(f"--steps is {steps}, and must be from 1 to 1,000,000.")
        make_empty_folder(out)
        iterates, grads = minimize(cocob_bounded(1.0), steps + 1)
        rates = effective_rates(iterates, grads)
        shown = int(np.argmax(grads > 0)) + 1 if (grads > 0).any() else len(iterates)
        descents = {rate: minimize(optax.sgd(rate), shown)[0] for rate in DESCENT_RATES}
        plot(iterates[:shown], descents, rates).savefig(out / "figure1.png")
    print("COCOB's first iterates:", ", ".join(f"{x:.2f}" for x in iterates[:shown]))
    print(f"Its effective learning rate peaks at {rates.max():.2f}, and ends at {rates[-1]:.2f}.")
    print(f"Wrote figure1.png in {out}")


if __name__ == "__main__":
    tyro.cli(main)
