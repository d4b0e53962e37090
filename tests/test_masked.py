import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from references import replay

import cocob_optax as co
import lottery

KEEP = np.array([[True, False], [False, True]])
MASK = {"kernel": KEEP, "bias": None}


def weights():
    return {"kernel": jnp.array([[1.0, 2.0], [3.0, 0.0]]), "bias": jnp.ones(2)}


def grads(pruned=1.0, steps=5):
    kernel = np.where(KEEP, 1, pruned).astype(np.float32)
    return {"kernel": np.stack([kernel] * steps), "bias": np.ones((steps, 2), np.float32)}


@pytest.mark.parametrize(
    "inner",
    [
        co.cocob(weight_decay=0.1),
        optax.adamw(0.1, weight_decay=0.5),
        optax.chain(optax.add_noise(1.0, 0.0, jax.random.key(0)), optax.sgd(0.01, momentum=0.9)),
        optax.contrib.muon(0.1),
    ],
)
def test_pruned_weights_are_zero_from_the_first_step_and_all_others_move(inner):
    iterates, _ = replay(lottery.masked(inner, MASK), weights(), grads())
    assert not np.asarray(iterates["kernel"])[:, ~KEEP].any()
    assert iterates["kernel"][-1, 1, 1] != 0  # a survivor that happened to be zero
    assert (iterates["bias"][-1] != 1).all()


def test_unpruned_leaves_descend():
    iterates, _ = replay(lottery.masked(optax.sgd(0.25), MASK), weights(), grads(steps=1))
    assert iterates["bias"].tolist() == [[0.75, 0.75]]


@pytest.mark.parametrize("bad", [1e30, np.nan, np.inf])
def test_a_pruned_weights_gradient_has_no_effect(bad):
    tx = lottery.masked(optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0)), MASK)
    chex.assert_trees_all_equal(
        replay(tx, weights(), grads(bad))[0], replay(tx, weights(), grads(0))[0]
    )


def test_one_compiled_donating_step_serves_every_round():
    saved, mask, traces = weights(), lottery.full_mask(weights()), []
    tx = lottery.masked(co.cocob(), mask)

    @jax.jit(donate_argnums=0)
    def step(state):
        traces.append(1)
        return state.apply_gradients(grads=jax.tree.map(jnp.ones_like, state.params))

    for left in (4, 3, 2):
        params, opt_state = lottery.rewind(saved, mask, tx)
        state = step(step(TrainState(jnp.int32(0), None, params, tx, opt_state)))
        chex.assert_trees_all_equal(lottery.get_mask(state.opt_state), mask)
        assert np.count_nonzero(state.params["kernel"]) == left
        mask = lottery.prune(state.params, mask, 0.3)
    assert len(traces) == 1
    chex.assert_trees_all_equal(saved, weights())


def test_rewind_takes_a_mask_of_other_leaves_than_the_first():
    tx = optax.chain(optax.clip(1.0), lottery.masked(optax.sgd(1.0), MASK))
    _, state = lottery.rewind(weights(), {"kernel": None, "bias": np.array([True, False])}, tx)
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(lottery.get_mask(state))) == {
        "kernel": None,
        "bias": [True, False],
    }


@pytest.mark.parametrize(
    ("inner", "rate"),
    [
        (optax.adam(lambda t: t / 10), 0.6),
        (optax.inject_hyperparams(optax.adam)(lambda t: t / 10), 0.6),
        (optax.MultiSteps(optax.adam(lambda t: t / 10), 2), 0.3),
    ],
)
def test_late_rewinding_moves_the_schedule_but_not_the_bias_correction(inner, rate):
    tx = lottery.masked(inner, MASK)
    params, state = lottery.rewind(weights(), MASK, tx, step=6)
    for _ in range(1 + isinstance(inner, optax.MultiSteps)):
        updates, state = tx.update(jax.tree.map(jnp.ones_like, params), state, params)
    np.testing.assert_allclose(updates["bias"], -rate, rtol=1e-4)  # a fresh Adam steps by its rate


def test_nnx_optimizer_through_two_rounds():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    saved = jax.tree.map(jnp.copy, nnx.state(model, nnx.Param))
    mask = lottery.prune(saved, lottery.full_mask(saved), 0.25)
    optimizer = nnx.Optimizer(model, lottery.masked(co.cocob(), mask), wrt=nnx.Param)
    step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: m(jnp.ones(2)).sum())(m)))
    step(model, optimizer)
    assert np.count_nonzero(model.kernel[...]) == 3

    first = lottery.get_mask(optimizer.opt_state)
    mask = lottery.prune(nnx.state(model, nnx.Param), first, 0.3)
    params, opt_state = lottery.rewind(saved, mask, optimizer.tx)
    nnx.update(model, params)
    nnx.update(optimizer.opt_state, nnx.as_pure(nnx.state(opt_state)))
    step(model, optimizer)
    assert np.count_nonzero(model.kernel[...]) == 2
    assert lottery.summary(first).kept == 3


def test_equinox_model():
    params = eqx.filter(eqx.nn.MLP(2, 2, 2, 0, key=jax.random.key(0)), eqx.is_array)
    mask = jax.tree.map(lambda _: KEEP, lottery.full_mask(params))
    tx = lottery.masked(co.cocob(), mask)
    updates, _ = tx.update(params, tx.init(params), params)
    np.testing.assert_array_equal(optax.apply_updates(params, updates).layers[0].weight != 0, KEEP)


def test_inside_partition():
    params, mask = (
        {"a": weights(), "b": weights()},
        {"a": MASK, "b": {"kernel": ~KEEP, "bias": None}},
    )
    tx = optax.partition(
        {n: lottery.masked(optax.sgd(0.1), mask) for n in "ab"}, {n: n for n in "ab"}
    )
    start, state = lottery.rewind(params, mask, tx)
    chex.assert_trees_all_equal(lottery.get_mask(state), mask)
    iterates, _ = replay(tx, start, {"a": grads(), "b": grads()})
    np.testing.assert_array_equal(iterates["b"]["kernel"][-1] != 0, ~KEEP)


def test_tree_map_params():
    tx = lottery.masked(optax.trace(0.9), MASK)
    shapes = optax.tree_map_params(tx, jnp.shape, tx.init(weights()))
    assert shapes.mask["kernel"] == shapes.inner_state.trace["kernel"] == (2, 2)
    specs = {"kernel": "rows", "bias": "whole"}
    mapped = optax.tree_map_params(
        tx,
        lambda x, spec: None if x is None else spec,
        tx.init(weights()),
        specs,
        is_leaf=lambda x: x is None,
    )
    assert mapped.mask == {"kernel": "rows", "bias": None}


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="holds no mask"):
        lottery.rewind(weights(), MASK, optax.adam(0.1))
    with pytest.raises(ValueError, match="leaf other is not among"):
        lottery.masked(optax.adam(0.1), {"other": KEEP}).init(weights())
    with pytest.raises(ValueError, match="needs the weights"):
        lottery.masked(optax.adam(0.1), MASK).update(weights(), None)


def test_donation_deletes_neither_saved_weights_nor_a_fetched_mask():
    saved, tx = weights(), lottery.masked(optax.sgd(0.1), MASK)
    params, state = lottery.apply_mask(saved, MASK), tx.init(saved)
    mask = lottery.get_mask(state)
    jax.jit(lambda p, s: tx.update(p, s, p), donate_argnums=(0, 1))(params, state)
    assert params["bias"].is_deleted()
    chex.assert_trees_all_equal((saved, mask), (weights(), MASK))


def test_rewind_refuses_a_mask_that_part_of_the_optimizer_would_ignore():
    params, mask = {"a": weights(), "b": weights()}, {"a": MASK, "b": MASK}
    parts = {"a": lottery.masked(optax.sgd(0.1), mask), "b": optax.sgd(0.1)}
    with pytest.raises(ValueError, match="covers b/kernel"):
        lottery.rewind(params, mask, optax.partition(parts, {n: n for n in "ab"}))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.usefixtures("on_cpu")
def test_the_mask_in_a_state_is_sharded_like_its_weights(axis_type):
    sharding = NamedSharding(jax.make_mesh((2,), ("x",), (axis_type,)), P("x"))
    params = jax.device_put(weights(), sharding)
    with jax.set_mesh(sharding.mesh):
        state = jax.jit(lottery.masked(optax.sgd(0.1), MASK).init)(params)
    assert state.mask["kernel"].sharding.is_equivalent_to(sharding, 2)
    np.testing.assert_array_equal(state.mask["kernel"], KEEP)
