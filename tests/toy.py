"""A small problem for the search's tests. As a script, it runs a search in a run folder.

The run folder in fixtures/ was made from this problem: changing it would stop that from resuming.
"""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cocob_optax
import lottery

_INPUTS = np.random.RandomState(0).randn(200, 5).astype(np.float32)
_LABELS = (_INPUTS[:, 0] + _INPUTS[:, 1] > 0).astype(np.int32)
TRAIN, VALIDATION, TEST = ((_INPUTS[i], _LABELS[i]) for i in np.split(np.arange(200), [120, 160]))


def init(key):
    rng = np.random.RandomState(np.asarray(jax.random.key_data(key)))
    first, second = (rng.randn(*shape).astype(np.float32) / 2 for shape in ((5, 8), (8, 2)))
    return {
        "hidden": {"kernel": first, "bias": np.zeros(8, np.float32)},
        "output": {"kernel": second},
    }


def forward(params, batch):
    hidden = jax.nn.relu(batch[0] @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    return hidden @ params["output"]["kernel"]


def loss(params, batch):
    logits = forward(params, batch)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])
    return losses.mean(), {"accuracy": logits.argmax(-1) == batch[1]}


def search(**options):
    problem = {
        "init": init,
        "loss": loss,
        "train_data": TRAIN,
        "validation_data": VALIDATION,
        "test_data": TEST,
    }
    settings = {"steps": 25, "eval_every": 10, "batch_size": 20, "rounds": 2, "fraction": 0.25}
    settings["optimizer"] = cocob_optax.cocob()
    return lottery.find_tickets(**problem | settings | options)


def doubling_train(job):
    """Doubles the weights, and adds the number of steps to the state: easy to follow by hand."""

    def after(factor, step):
        state = None if job.state is None else job.state + jnp.float32(step - job.start_step)
        return jax.tree.map(lambda w: w * factor, job.params), state

    accuracy = float(np.count_nonzero(job.params["hidden"]["kernel"]) > 20)
    rewind_point = job.keep_step and after(1.5, job.keep_step)
    return lottery.Trained(*after(2, 100), {"validation_accuracy": accuracy}, {}, rewind_point)


def own_search(**options):
    """A search that compiles no training."""
    settings = {"init": init, "train": doubling_train, "rounds": 2, "fraction": 0.25}
    return lottery.find_tickets(**settings | options)


if __name__ == "__main__":

    def announce(progress):
        # In one write, since two threads report.
        os.write(1, "{} {} {} {}\n".format(*progress).encode())

    search(out=sys.argv[1], rounds=int(sys.argv[2]), on_progress=announce)
