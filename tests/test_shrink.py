"""A shrunk network has the masked one's outputs, or is refused."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import lottery
from lottery import Units
from lottery.recipes import get_recipe

IMAGES = np.random.default_rng(0).normal(size=(3, 4, 4, 2)).astype(np.float32)


def filled(shapes):
    """Random values, so that no bias or statistic is zero. Variances stay positive."""
    rng = np.random.default_rng(0)

    def fill(path, x):
        values = rng.normal(0.1, 0.5, x.shape).astype(np.float32)
        return jnp.asarray(abs(values) + 0.5 if "var" in jax.tree_util.keystr(path) else values)

    return jax.tree.map_with_path(fill, shapes)


def halved(params, units):
    return lottery.prune(params, lottery.full_mask(params), 0.5, scope="layer", structure=units)


class Net(nn.Module):
    conv: int = 6
    inner: int = 8
    gate: int = 4
    norm: type = nn.BatchNorm

    @nn.compact
    def __call__(self, x):
        norm = self.norm(True, name="norm") if self.norm is nn.BatchNorm else self.norm(name="norm")
        x = nn.relu(norm(nn.Conv(self.conv, (3, 3), name="conv")(x)))
        x = nn.sigmoid(nn.Conv(self.inner, (3, 3), 2, name="inner")(x))
        x = nn.Dense(4, name="stream")(x.reshape(len(x), -1))
        gated = nn.gelu(nn.Dense(self.gate, name="gate")(x)) * nn.Dense(self.gate, name="up")(x)
        return x + nn.Dense(4, name="down")(gated)


def linen(norm=nn.BatchNorm):
    def forward(net):
        widths = {name: n for name, n in net.widths.items() if name in ("conv", "inner", "gate")}
        return Net(**widths, norm=norm).apply({"params": net.params, **net.state}, IMAGES)

    variables = filled(jax.eval_shape(Net(norm=norm).init, jax.random.key(0), IMAGES))
    return variables.pop("params"), variables, forward


def test_convolutions_batch_norm_flatten_and_a_gated_residual_block():
    params, state, forward = linen()
    units = Units(["conv", "norm", "inner", "stream"], [("gate", "up"), "down"])
    mask = jax.device_get(halved(params, units))
    small = lottery.shrink(params, mask, units, forward, state)
    assert small.widths == {"conv": 3, "inner": 4, "gate": 2, "up": 2}
    assert lottery.summary(small.mask).total == lottery.summary(mask).kept
    outputs = Net(3, 4, 2).apply({"params": small.params, **small.state}, IMAGES)
    expected = Net().apply({"params": lottery.apply_mask(params, mask), **state}, IMAGES)
    np.testing.assert_allclose(outputs, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("norm", "chain", "message"),
    [
        (nn.LayerNorm, ["conv", "norm", "inner"], "the outputs change"),
        (nn.BatchNorm, ["conv", "inner"], "the network no longer runs"),
        (nn.BatchNorm, ["stream", ("gate", "up")], "the network no longer runs"),
    ],
    ids=["layer norm", "batch norm left out", "residual stream"],
)
def test_what_would_change_the_outputs_is_refused(norm, chain, message):
    params, state, forward = linen(norm)
    with pytest.raises(ValueError, match=f"units of {chain[0]}/kernel, {message}"):
        lottery.shrink(params, halved(params, Units(chain)), Units(chain), forward, state)


def test_units_that_are_still_read_and_a_blind_check_are_refused():
    (params, _, forward), units = linen(), Units(["conv", "norm", "inner"])
    mask = lottery.full_mask(params)
    mask["conv"]["kernel"] = mask["conv"]["kernel"].at[..., 0].set(False)  # its bias lives on
    with pytest.raises(ValueError, match=r"structure=lottery\.Units"):
        lottery.shrink(params, mask, units, forward)
    with pytest.raises(ValueError, match="outputs that depend on the `params`"):
        lottery.shrink(params, halved(params, units), units, lambda net: IMAGES)


def test_equinox():
    key = jax.random.key(0)
    model = eqx.nn.Sequential(
        [
            eqx.nn.Conv2d(4, 6, 2, key=key),
            eqx.nn.Lambda(lambda x: jnp.tanh(x).ravel()),
            eqx.nn.Linear(18, 2, key=key),
        ]
    )
    units = Units(["layers/0", "layers/2"])
    mask = halved(model, units)
    small = lottery.shrink(model, mask, units, lambda net: net.params(IMAGES[0])).params
    assert small.layers[2].weight.shape == (2, 9)
    np.testing.assert_allclose(
        small(IMAGES[0]), lottery.apply_mask(model, mask)(IMAGES[0]), atol=1e-6
    )


@pytest.mark.parametrize("name", ["conv2", "resnet20"])
def test_recipes_shrink_and_train_on(name):
    recipe = get_recipe(name)
    model = nnx.eval_shape(lambda: recipe.model((4, 4, 2), 3, 0.125, nnx.Rngs(0)))
    graph, *arrays = nnx.split(model, nnx.Param, ...)
    params, state = filled(arrays)

    def outputs(params, state):
        return nnx.merge(graph, params, state)(IMAGES, training=False)

    mask, forward = halved(params, recipe.units), jax.jit(outputs)
    small = lottery.shrink(params, mask, recipe.units, lambda net: forward(*net[:2]), state)
    with jax.default_matmul_precision("highest"):  # as compiled already
        expected = forward(lottery.apply_mask(params, mask), state)
        np.testing.assert_allclose(forward(*small[:2]), expected, rtol=1e-4, atol=1e-4)
    grads = jax.eval_shape(jax.grad(lambda p: outputs(p, small.state).sum()), small.params)
    assert sum(g.size for g in jax.tree.leaves(grads)) < 0.6 * lottery.summary(mask).total
