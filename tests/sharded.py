"""A search on a model whose hidden units are spread over all devices.

As a script it is one of two processes: python sharded.py OUT PORT PROCESS
"""

import sys

import jax
import jax.numpy as jnp
import optax
import toy
from jax import NamedSharding, P
from jax.sharding import AxisType

import lottery

INPUTS, HIDDEN = 5, 296
SPECS = {"hidden": {"kernel": P(None, "x"), "bias": P("x")}, "output": {"kernel": P("x")}}


def mesh_of(axis_type, size=None):
    return jax.make_mesh((size or jax.device_count(),), ("x",), (axis_type,))


def shardings(mesh):
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), SPECS)


def init(key):
    first, second = jax.random.split(key)
    return {
        "hidden": {"kernel": jax.random.normal(first, (INPUTS, HIDDEN)), "bias": jnp.zeros(HIDDEN)},
        "output": {"kernel": jax.random.normal(second, (HIDDEN, 2)) / HIDDEN},
    }


def search(mesh, **options):
    whole = NamedSharding(mesh, P()) if mesh.explicit_axes else None

    def loss(params, batch):
        hidden = jax.nn.relu(batch[0] @ params["hidden"]["kernel"] + params["hidden"]["bias"])
        logits = jnp.dot(hidden, params["output"]["kernel"], out_sharding=whole)
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch[1], 2)).mean()

    sharded_init = jax.jit(init, out_shardings=shardings(mesh))
    return toy.search(init=sharded_init, loss=loss, **{"controls": ["random_mask"]} | options)


if __name__ == "__main__":
    out, port, process = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 4)
    address = f"localhost:{port}"
    jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    mesh = mesh_of(AxisType.Auto)
    levels = search(mesh, out=out, on_progress=lambda p: p.result and print(*p[:3], flush=True))
    if jax.process_index() == 0:  # a read waits for no other process
        lottery.load_level(out, 0)
    print("kept", lottery.summary(levels[-1].mask).kept, flush=True)
