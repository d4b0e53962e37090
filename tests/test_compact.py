"""Optimizer state for survivors only."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toy
from flax import nnx
from references import run

import cocob_optax as co
import lottery
from lottery import _compaction, _training

rng = np.random.default_rng(0)
PARAMS = {"kernel": rng.normal(size=(40, 50)).astype(np.float32), "bias": np.ones(5, np.float32)}
MASK = {"kernel": rng.permutation(2000).reshape(40, 50) < 100, "bias": None}


def trained(tx):
    def grad_of(params, t):
        return jax.tree.map(lambda w: jnp.sin(w + t), params)

    return run(tx, PARAMS, grad_of, jnp.arange(10.0))


def size(state):
    return sum(x.nbytes for x in jax.tree.leaves(state))


@pytest.mark.parametrize(
    "inner",
    [
        co.cocob(),
        optax.chain(
            optax.clip_by_global_norm(1),
            optax.adamw(0.1, weight_decay=1, mask=lambda p: jax.tree.map(lambda w: w.ndim > 1, p)),
        ),
    ],
    ids=["cocob", "adamw"],
)
def test_same_results(inner):
    compact, whole = (trained(lottery.masked(inner, MASK, compact=x))[0] for x in (True, False))
    chex.assert_trees_all_close(compact, whole, rtol=1e-5, atol=1e-6)


def test_nine_times_less_state_at_a_twentieth():
    states = [lottery.masked(co.cocob(), MASK, compact=x).init(PARAMS) for x in (True, False)]
    assert list(map(size, states)) == [2000 + 100 * 24 + 5 * 20 + 4, 2000 * 21 + 5 * 20 + 4]
    np.testing.assert_array_equal(lottery.get_mask(states[0])["kernel"], MASK["kernel"])


@pytest.mark.parametrize(
    "inner",
    [
        co.cocob_plus(),
        co.kt(),
        optax.MultiSteps(optax.chain(optax.centralize(), optax.adam(1e-9)), 8),
    ],
    ids=["whitening", "averaging", "centralizing, late and by little"],
)
def test_other_optimizers_are_refused(inner):
    with pytest.raises(ValueError, match="treats each weight by itself"):
        lottery.masked(inner, MASK, compact=True).init(PARAMS)


def test_rewind_takes_only_masks_within_the_first():
    tx, smaller = lottery.masked(optax.sgd(1.0), MASK, compact=True), np.triu(MASK["kernel"])
    params, state = lottery.rewind(PARAMS, MASK | {"kernel": smaller}, tx)
    np.testing.assert_array_equal(tx.update(PARAMS, state, params)[0]["kernel"] != 0, smaller)
    with pytest.raises(ValueError, match="weights of kernel that this compact optimizer has no"):
        lottery.rewind(PARAMS, lottery.full_mask(PARAMS), tx)


def test_nnx_optimizer_made_under_jit():
    model = nnx.Dict({name: nnx.Param(jnp.array(w)) for name, w in PARAMS.items()})
    tx = lottery.masked(optax.sgd(0.5, momentum=0.9), MASK, compact=True)
    optimizer = nnx.jit(lambda m: nnx.Optimizer(m, tx, wrt=nnx.Param))(model)
    optimizer.update(model, nnx.state(model))
    np.testing.assert_array_equal(model.kernel[...], PARAMS["kernel"] * MASK["kernel"] / 2)


@pytest.mark.usefixtures("on_cpu")
def test_the_search_compacts_only_long_sparse_levels():
    params = {"kernel": jnp.ones((500, 500))}

    def pays(share, steps, optimizer=co.cocob()):  # noqa: B008
        mask = {"kernel": np.arange(250_000).reshape(500, 500) < share * 250_000}
        return _compaction.compaction_rule(optimizer, steps)(params, mask)

    assert pays(0.05, 50_000)
    assert not pays(0.05, 50_000, optax.adam(1e-3))  # measured as no faster
    assert not (pays(0.05, 100) or pays(0.8, 50_000) or pays(0.05, 50_000, co.cocob_plus()))


def test_a_compact_search_has_the_same_results(monkeypatch):
    options = {"optimizer": co.cocob(), "rounds": 1, "controls": ["random_mask"]}
    whole = toy.search(**options)[1]
    monkeypatch.setattr(_training, "compaction_rule", lambda *_: lambda params, mask: True)
    compact = toy.search(**options)[1]
    chex.assert_trees_all_close(compact.trained_params, whole.trained_params, rtol=1e-5)
    for branch, result in whole.branches.items():
        assert compact.branches[branch].metrics == pytest.approx(result.metrics, rel=1e-5)
