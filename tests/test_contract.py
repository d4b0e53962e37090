"""Every optimizer goes wherever optax.adam goes. Add a new one to OPTIMIZERS."""

import functools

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

pytestmark = pytest.mark.usefixtures("strict_promotion")

# Each has one numeric argument, for inject_hyperparams.
OPTIMIZERS = {
    "cocob": lambda x=100.0: co.cocob(alpha=x),
    "cocob_decayed": lambda x=0.125: co.cocob(weight_decay=x),
    "cocob_bounded": lambda x=4.0: co.cocob_bounded(x),
    "kt": lambda x=0.5: co.kt(initial_wealth=x),
    "cocob_plus": lambda x=0.125: co.cocob_plus(weight_decay=x),
    "drawn_cocob": lambda x=100.0: co.with_random_iterate(co.cocob(alpha=x), jax.random.key(0)),
}
STEPS = 4
close = functools.partial(chex.assert_trees_all_close, rtol=1e-5, atol=1e-6)


@pytest.fixture(params=OPTIMIZERS)
def make(request):
    return OPTIMIZERS[request.param]


def weights(dtype=np.float32):
    values = np.linspace(-1, 1, 8).reshape(4, 2)
    return {"kernel": jnp.asarray(values.astype(dtype)), "bias": jnp.asarray([0.5, 0], dtype)}


def gradient(params):
    return jax.tree.map(lambda w: jnp.sin(w - 1), params)


def step(tx, carry, **extra):
    params, state = carry
    updates, state = tx.update(gradient(params), state, params, **extra)
    return optax.apply_updates(params, updates), state


def trained(tx, params, wrap=lambda f: f, steps=STEPS, **extra):
    carry, one = (params, tx.init(params)), wrap(functools.partial(step, tx, **extra))
    for _ in range(steps):
        carry = one(carry)
    return carry[0]


def test_descends(make):
    errors = [jnp.abs(p["kernel"] - 1).sum() for p in (weights(), trained(make(), weights()))]
    assert errors[1] < errors[0]


def test_jit_with_donation_works_in_place(make):
    tx, params = make(), weights()
    expected = trained(tx, params)
    close(trained(tx, params, lambda f: jax.jit(f, donate_argnums=0)), expected)
    assert params["kernel"].is_deleted()


def test_scan_and_cond(make):
    tx = make()

    def body(carry, go):
        return jax.lax.cond(go, functools.partial(step, tx), lambda c: c, carry), None

    flags = np.arange(2 * STEPS) % 2 == 0
    (params, _), _ = jax.lax.scan(body, (weights(), tx.init(weights())), flags)
    close(params, trained(tx, weights()))


def test_vmap(make):
    tx, starts = make(), [weights(), gradient(weights())]
    stacked = jax.tree.map(lambda *w: jnp.stack(w), *starts)
    carry, batched = (stacked, jax.vmap(tx.init)(stacked)), jax.vmap(functools.partial(step, tx))
    for _ in range(STEPS):
        carry = batched(carry)
    for i, start in enumerate(starts):
        close(jax.tree.map(lambda w, i=i: w[i], carry[0]), trained(tx, start))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: optax.chain(optax.clip(1e3), make()),
        lambda make: optax.apply_if_finite(make(), 1),
        lambda make: optax.inject_hyperparams(make)(),
        lambda make: lottery.masked(make(), lottery.full_mask(weights())),
    ],
    ids=["chain", "apply_if_finite", "inject_hyperparams", "lottery.masked"],
)
def test_wrappers_and_extra_arguments_change_nothing(make, wrap):
    close(trained(wrap(make), weights(), jax.jit, value=1.0), trained(make(), weights(), other=2))


def test_masked_and_partition(make):
    expected = trained(make(), {"kernel": weights()["kernel"]})["kernel"]
    masked = optax.masked(make(), {"kernel": True, "bias": False})
    split = optax.partition({"a": make(), "b": optax.sgd(0.1)}, {"kernel": "a", "bias": "b"})
    for tx in (masked, split):
        close(trained(tx, weights())["kernel"], expected)


def test_multi_steps(make):
    tx = optax.MultiSteps(make(), 2)
    with jax.numpy_dtype_promotion("standard"):  # as Optax needs here
        close(trained(tx, weights(), jax.jit, 2 * STEPS), trained(make(), weights()))


def test_tree_map_params_finds_the_arrays_shaped_like_parameters(make):
    tx = make()
    marked = optax.tree_map_params(tx, lambda _: "param", tx.init(weights()))
    shapes = {w.shape for w in weights().values()}
    for mark, leaf in zip(*map(jax.tree.leaves, (marked, tx.init(weights()))), strict=True):
        assert isinstance(mark, str) == (leaf.shape in shapes)


def test_init_on_shapes(make):
    shapes = jax.eval_shape(weights)
    chex.assert_trees_all_equal(make().init(shapes), make().init(weights()))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float64])
def test_dtypes_hold(make, dtype):
    tx, expected = make(), trained(make(), weights())
    with jax.enable_x64(dtype == jnp.float64):
        params = weights(dtype)
        state = tx.init(params)
        updates, new_state = tx.update(gradient(params), state, params)
        chex.assert_trees_all_equal_dtypes(updates, params, co.eval_params(new_state, params))
        chex.assert_trees_all_equal_dtypes(new_state, state)
        result = np.asarray(trained(tx, params)["kernel"], float)
    np.testing.assert_allclose(result, expected["kernel"], atol=0.02)


def test_zero_gradient_in_float16_moves_nothing(make):
    zeros = jnp.zeros(3, jnp.float16)
    iterates, _ = replay(make(), zeros, jnp.zeros((3, 3), jnp.float16))
    assert not np.asarray(iterates).any()


def test_weights_loaded_after_init_are_kept(make):
    tx = make()
    stale = tx.init(jax.tree.map(jnp.zeros_like, weights()))
    close(step(tx, (weights(), stale))[0], trained(tx, weights(), steps=1))


def test_train_state(make):
    state = TrainState.create(apply_fn=None, params=weights(), tx=make())
    for _ in range(STEPS):
        state = state.apply_gradients(grads=gradient(state.params))
    close(state.params, trained(make(), weights()))


def test_nnx_optimizer(make):
    model = nnx.Dict({name: nnx.Param(w) for name, w in weights().items()})
    optimizer = nnx.Optimizer(model, make(), wrt=nnx.Param)
    update = nnx.jit(lambda m, o: o.update(m, gradient(nnx.state(m, nnx.Param))))
    carry = (weights(), make().init(weights()))
    for _ in range(STEPS):
        update(model, optimizer)
        carry = step(make(), carry)
    close(nnx.to_pure_dict(nnx.state(model)), carry[0])
    evaluated = co.eval_params(optimizer.opt_state, nnx.state(model))
    close(nnx.to_pure_dict(evaluated), co.eval_params(carry[1], carry[0]))
    close(co.wealth(optimizer.opt_state, nnx.state(model)), co.wealth(carry[1], carry[0]))


def test_equinox_tree_with_none_leaves(make):
    params = eqx.filter(eqx.nn.MLP(2, 4, 2, 1, key=jax.random.key(0)), eqx.is_array)
    plain = [{"weight": layer.weight, "z": layer.bias} for layer in params.layers]
    close(*(jax.tree.leaves(trained(make(), tree)) for tree in (params, plain)))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.usefixtures("on_cpu")
def test_state_is_sharded_like_the_parameters(make, axis_type):
    sharding = NamedSharding(jax.make_mesh((4,), ("x",), (axis_type,)), P("x"))
    tx, params = make(), jax.device_put(weights()["kernel"], sharding)
    with jax.set_mesh(sharding.mesh):
        state = jax.jit(tx.init)(params)
        stepped = jax.jit(functools.partial(step, tx))((params, state))
    arrays = [leaf for leaf in jax.tree.leaves((state, stepped)) if leaf.shape == params.shape]
    assert all(leaf.sharding.is_equivalent_to(sharding, 2) for leaf in arrays)
    close(np.asarray(stepped[0]), np.asarray(trained(tx, weights()["kernel"], steps=1)))


@pytest.mark.usefixtures("on_cpu")
def test_explicit_sharding_needs_no_mesh_to_be_set(make):
    sharding = NamedSharding(jax.make_mesh((4,), ("x",), (AxisType.Explicit,)), P("x"))
    tx, params = make(), jax.device_put(weights()["kernel"], sharding)
    stepped = jax.jit(functools.partial(step, tx))((params, tx.init(params)))
    assert stepped[0].sharding.is_equivalent_to(sharding, 2)


def test_the_state_has_no_empty_array_which_orbax_would_refuse(make):
    assert all(leaf.size for leaf in jax.tree.leaves(make().init(jnp.ones(3))))


def test_lowers_for_accelerators(make):
    tx = make()
    exported = jax.export.export(
        jax.jit(lambda w: trained(tx, w, steps=1)), platforms=["tpu", "cuda"]
    )
    program = exported(weights()).mlir_module()
    assert "f64" not in program and "callback" not in program


def test_missing_or_integer_parameters_are_refused(make):
    with pytest.raises(ValueError, match=r"tx\.update\(grads, state, params\)"):
        make().update(weights(), make().init(weights()))
    with pytest.raises(TypeError, match="steps has dtype int32"):
        make().init({"steps": jnp.zeros(2, jnp.int32)})


@pytest.mark.parametrize(
    "wrap",
    [lambda tx, params: tx, lambda tx, params: lottery.masked(tx, lottery.full_mask(params))],
)
def test_a_whole_equinox_model_as_params(make, wrap):
    model = eqx.nn.MLP(2, 4, 2, 0, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_array)
    tx = wrap(make(), params)
    whole, filtered = (tx.update(params, tx.init(params), p)[0] for p in (model, params))
    chex.assert_trees_all_equal(whole, filtered)


def test_a_state_for_other_weights_is_refused(make):
    with pytest.raises(ValueError, match=r"leaf bias of shape \(3,\)"):
        make().update(weights(), make().init(weights() | {"bias": jnp.ones(3)}), weights())
