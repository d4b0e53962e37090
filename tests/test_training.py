"""The default training function, through find_tickets."""

import itertools
import threading

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from references import run

import cocob_optax as co
import lottery


def full_batch_iterates(tx, params, steps):
    grad = jax.grad(lambda p, _: toy.loss(p, toy.TRAIN)[0])
    return run(tx, params, grad, np.arange(steps))


def at(iterates, step):
    return jax.tree.map(lambda w: w[step - 1], iterates)


def test_measures_match_a_plain_loop():
    # Validating on flipped labels after a while makes the best step an early one.
    validation = (
        toy.VALIDATION[0],
        np.where(np.arange(40) < 8, 1 - toy.VALIDATION[1], toy.VALIDATION[1]),
    )
    level = toy.search(batch_size=120, steps=45, rounds=1, controls=(), validation_data=validation)[
        1
    ]
    iterates, _ = full_batch_iterates(lottery.masked(co.cocob(), level.mask), level.params, 45)
    steps = [10, 20, 30, 40, 45]
    losses = [toy.loss(at(iterates, step), validation)[0] for step in steps]
    best = steps[np.argmin(losses)]
    assert best < 45
    assert level.branches["ticket"].curves["step"] == steps
    np.testing.assert_allclose(level.branches["ticket"].curves["validation_loss"], losses, 1e-3)
    assert level.metrics["early_stop_step"] == best
    for stage, step in (("early_stop", best), ("final", 45)):
        loss, metrics = toy.loss(at(iterates, step), toy.TEST)
        assert level.metrics[f"{stage}_test_loss"] == pytest.approx(float(loss), 1e-3)
        assert level.metrics[f"{stage}_test_accuracy"] == pytest.approx(metrics["accuracy"].mean())


def test_the_average_is_what_gets_evaluated_and_pruned():
    (dense,) = toy.search(optimizer=co.kt(), batch_size=120, rounds=0)
    iterates, _ = full_batch_iterates(co.kt(), dense.params, 24)
    mean = jax.tree.map(lambda w1, w: (w1 + w.sum(0)) / 25, dense.params, iterates)
    chex.assert_trees_all_close(dense.trained_params, mean, atol=1e-4)


@pytest.mark.usefixtures("on_cpu")
def test_later_rounds_compile_nothing_and_threads_change_no_result(caplog):
    def start_listening(progress):
        if progress.level < 2:
            caplog.clear()

    options = {"rounds": 4, "controls": ("reinit", "random_mask")}
    # A context that other threads would not see makes the branches take turns.
    with jax.log_compiles():
        in_turn = toy.search(**options, on_progress=start_listening)
    assert not [record for record in caplog.records if "Compiling" in record.message]
    threads = set()
    side_by_side = toy.search(**options, on_progress=lambda _: threads.add(threading.get_ident()))
    assert len(threads) > 1
    assert side_by_side == in_turn
    assert side_by_side[4].metrics["final_test_accuracy"] > 0.7


def test_one_compilation_of_the_step():
    traces = []

    def loss(params, batch, training):
        traces.append(training)
        return toy.loss(params, batch)

    toy.search(loss=loss, rounds=3, trials=2, rewind_step=3)
    assert traces.count(True) == 1


def test_late_rewinding_keeps_step_k_and_resumes_the_schedule():
    tx = optax.sgd(optax.linear_schedule(0.5, 0.0, 25))
    levels = toy.search(optimizer=tx, rewind_step=7, batch_size=120, rounds=1, controls=())
    rest = optax.sgd(optax.linear_schedule(0.5 * 18 / 25, 0.0, 18))
    for level, inner in zip(levels, (rest, lottery.masked(rest, levels[1].mask)), strict=True):
        iterates, _ = full_batch_iterates(inner, level.params, 18)
        chex.assert_trees_all_close(level.trained_params, at(iterates, 18), atol=1e-5)
    assert levels[1].branches["ticket"].curves["step"] == [10, 20, 25]


def test_late_rewinding_keeps_the_run_that_happened_even_if_its_batches_never_repeat():
    batches = [tuple(x[i : i + 12] for x in toy.TRAIN) for i in range(100)]
    (dense,) = toy.search(
        train_data=iter(batches), optimizer=optax.sgd(0.1), rewind_step=7, rounds=0
    )
    start = toy.own_search(rounds=0)[0].params
    stacked = jax.tree.map(lambda *x: np.stack(x), *batches[:7])
    iterates, _ = run(optax.sgd(0.1), start, jax.grad(lambda p, b: toy.loss(p, b)[0]), stacked)
    chex.assert_trees_all_close(dense.params, at(iterates, 7), atol=1e-6)


@pytest.mark.usefixtures("on_cpu")
def test_a_sharded_equinox_model_in_a_run_folder(tmp_path):
    sharding = NamedSharding(jax.make_mesh((2,), ("x",), (AxisType.Auto,)), P("x"))

    def split(key):
        return eqx.partition(eqx.nn.MLP(5, 2, 8, 1, key=key), eqx.is_array)

    def loss(state, batch):  # a first argument of that name is still the parameters
        logits = jax.vmap(eqx.combine(state, split(jax.random.key(0))[1]))(batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    level = toy.search(
        init=lambda key: jax.device_put(split(key)[0], sharding), loss=loss, rounds=1, out=tmp_path
    )[1]
    weights = [layer.weight for layer in level.trained_params.layers]
    assert sum(map(np.count_nonzero, weights)) == 42
    assert all(w.sharding == sharding for w in weights)
    assert level.metrics["final_test_loss"] < 0.6


def test_state_rewinds_and_each_step_has_its_own_key():
    def init(key):
        return toy.init(key), {"steps": 0, "draws": jnp.zeros(25), "key": key}

    def loss(params, batch, state, key, training):
        draws = state["draws"].at[state["steps"]].set(jax.random.uniform(key))
        metrics = {"training": training, "steps": state["steps"]}
        return (
            toy.loss(params, batch)[0],
            metrics,
            state | {"steps": state["steps"] + 1, "draws": draws},
        )

    level = toy.search(init=init, loss=loss, rewind_step=5, rounds=1, controls=())[1]
    assert (level.state["steps"], level.trained_state["steps"]) == (5, 25)
    assert len(set(level.trained_state["draws"].tolist())) == 25
    assert (level.metrics["final_test_steps"], level.metrics["final_test_training"]) == (25, 0)


def test_each_epoch_shows_every_example_once():
    def loss(params, batch, state, training):
        return toy.loss(params, batch)[0], {}, state.at[batch[2]].add(1)

    data = {
        f"{name}_data": (*toy.TRAIN, np.arange(120)) for name in ("train", "validation", "test")
    }
    (dense,) = toy.search(
        init=lambda key: (toy.init(key), jnp.zeros(120)), loss=loss, steps=18, rounds=0, **data
    )
    assert dense.trained_state.tolist() == [3] * 120


class Loader:
    """Like PyTorch's: iterable again and again, with lists for batches and a short last one."""

    def __init__(self, split, size):
        self.batches = [[x[i : i + size] for x in split] for i in range(0, len(split[0]), size)]

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.parametrize(
    ("train", "validation"),
    [
        (Loader(toy.TRAIN, 120), Loader(toy.VALIDATION, 25)),
        (itertools.repeat(toy.TRAIN), iter(Loader(toy.VALIDATION, 25))),
        (lambda seed: [toy.TRAIN], [toy.VALIDATION]),
    ],
)
def test_streams_train_as_arrays_do(train, validation):
    level = toy.search(
        train_data=train, validation_data=validation, test_data=None, rounds=1, controls=()
    )[1]
    iterates, _ = full_batch_iterates(lottery.masked(co.cocob(), level.mask), level.params, 25)
    expected = toy.loss(at(iterates, 25), toy.VALIDATION)[0]
    assert level.metrics["final_validation_loss"] == pytest.approx(float(expected), 1e-3)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.chain(optax.adam(0.05), optax.contrib.reduce_on_plateau()),
        optax.contrib.schedule_free_adamw(0.1),
    ],
)
def test_optimizers_that_ask_for_more(optimizer, tmp_path):
    levels = toy.search(optimizer=optimizer, batch_size=120, rounds=1, controls=(), out=tmp_path)
    assert levels[1].metrics["final_test_accuracy"] > 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"optimizer": optax.sgd(1e38)},
            "diverged in trial 0, level 0, branch ticket.* at step 10",
        ),
        ({"optimizer": optax.adam}, "Pass one such as"),
        ({"steps": 0}, "steps must be"),
        ({"rewind_step": 25}, "from 0 to 24"),
        ({"metric": "f1", "higher_is_better": True}, "measures .'accuracy', 'loss'"),
        ({"train_data": (toy.TRAIN[0], toy.TEST[1])}, r"0: \(120, 5\), 1: \(40,\)"),
        ({"train_data": list(toy.TRAIN)}, "as a tuple"),
        ({"train_data": iter([toy.TRAIN])}, "has run out"),
        ({"train_data": [(*toy.TRAIN, "a.png")]}, "text or objects at 2"),
        ({"train_data": type("Examples", (), {"__getitem__": print})()}, "in a loader"),
        ({"init": lambda key: toy.init(key) | {"batch_stats": 1.0}}, "batch_stats is state"),
        ({"init": lambda key: toy.init(key) | {"n": nnx.BatchStat(1.0)}}, "n is state"),
        ({"validation_data": []}, "validation_data is empty"),
        ({"validation_data": itertools.repeat(toy.TEST)}, "seems endless"),
        ({"loss": lambda params, batch, key: 0.0}, "needs a `training` argument"),
        ({"loss": lambda params, batch: batch[0]}, "Return its mean"),
        ({"loss": lambda params, batch: (0.0, 1.0)}, "metrics is a dict"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        toy.search(**options)
