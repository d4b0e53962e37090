"""One search over all the devices of a TPU slice or a GPU cluster.

Start it once on each host, with a folder that all of them share:

    srun python many_devices.py --cluster --out /shared/run
"""

from pathlib import Path

import flax.linen as nn
import jax
import optax
import tyro
from sklearn.datasets import load_digits

import lottery


def main(cluster: bool = False, out: Path = Path("runs/many-devices"), steps: int = 500) -> float:
    if cluster:
        jax.distributed.initialize()  # finds its peers on Cloud TPU, Slurm and Open MPI
    mesh = jax.make_mesh((jax.device_count(),), ("devices",), (jax.sharding.AxisType.Auto,))
    x, y = load_digits(return_X_y=True)  # the same on every host
    hidden = nn.Dense(32 * mesh.size)
    model = nn.Sequential([lambda x: x / 16, hidden, nn.relu, nn.Dense(10)])

    def make(key: jax.Array) -> dict:
        return model.init(key, x[:1])

    def by_hidden_unit(leaf: jax.ShapeDtypeStruct) -> jax.NamedSharding:
        axis = leaf.shape.index(hidden.features) if hidden.features in leaf.shape else None
        return jax.NamedSharding(
            mesh, jax.P() if axis is None else jax.P(*[None] * axis, "devices")
        )

    def loss(params: dict, batch: tuple) -> tuple:
        logits = model.apply(params, batch[0])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])
        return losses.mean(), {"accuracy": logits.argmax(-1) == batch[1]}

    # Born sharded, the weights are never whole on one device. The rest follows them.
    shardings = jax.tree.map(by_hidden_unit, jax.eval_shape(make, jax.random.key(0)))
    init = jax.jit(make, out_shardings=shardings)
    train, validation = (x[:1400], y[:1400]), (x[1400:], y[1400:])
    levels = lottery.find_tickets(init, loss, train, validation, steps=steps, rounds=2, out=out)
    accuracy = levels[-1].metrics["final_validation_accuracy"]
    print(f"{levels[-1].remaining:.0%} of the weights left, accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    tyro.cli(main)
