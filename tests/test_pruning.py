"""Few shapes are used, as each new one costs a compilation."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from references import pruned

import lottery
from lottery._counting import Total, digits

pytestmark = pytest.mark.usefixtures("strict_promotion")

SHAPES = [(25, 40), (4, 5, 100)]
DISTRIBUTIONS = [
    lambda rng, shape: rng.normal(size=shape),
    lambda rng, shape: rng.normal(size=shape) * 1e-20,
    lambda rng, shape: rng.integers(-2, 3, shape),
    lambda rng, shape: np.ones(shape),
    lambda rng, shape: rng.normal(size=shape) * (rng.random(shape) < 0.3),
    lambda rng, shape: 10 ** rng.uniform(-42, 38, shape),
]


def tree(arrays, dtype=None):
    return [{"kernel": jnp.asarray(np.asarray(array, dtype))} for array in arrays]


def kept(mask):
    return [leaf.kept for leaf in lottery.summary(mask).leaves.values()]


def normal_params(seed=0):
    return tree([np.random.default_rng(seed).normal(size=shape) for shape in SHAPES], np.float32)


@st.composite
def problems(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**31)))
    weights = [
        draw(st.sampled_from(DISTRIBUTIONS))(rng, shape).astype(np.float32) for shape in SHAPES
    ]
    masks = [rng.random(shape) < draw(st.sampled_from([1, 0.5, 0.003, 0])) for shape in SHAPES]
    return weights, masks, Fraction(draw(st.integers(0, 999)), 1000)


def assert_masks(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@settings(max_examples=300)
@given(problems(), st.sampled_from([np.float32, jnp.bfloat16]))
def test_global_pruning_matches_a_sort(problem, dtype):
    weights, masks, fraction = problem
    weights = [w.astype(dtype) for w in weights]
    count = round(fraction * sum(int(mask.sum()) for mask in masks))
    result = lottery.prune(tree(weights), tree(masks), float(fraction), strict=False)
    assert_masks(result, pruned(list(map(abs, weights)), masks, count))


@settings(max_examples=200)
@given(problems())
def test_signed_scores_in_stacked_layers_match_a_sort(problem):
    scores, masks, fraction = problem
    first, stacked = jax.tree.leaves(
        lottery.prune(
            normal_params(),
            tree(masks),
            float(fraction),
            scope="layer",
            scores=tree(scores),
            layer_axis={"1": 1},
            strict=False,
        )
    )
    layers = [(first, scores[0], masks[0])]
    layers += [(np.asarray(stacked)[:, i], scores[1][:, i], masks[1][:, i]) for i in range(5)]
    for ours, score, mask in layers:
        assert_masks(ours, pruned([score], [mask], round(fraction * int(mask.sum()))))


def test_the_scopes_on_layers_of_1000_and_2000():
    params = tree([np.full(SHAPES[0], 2), np.ones(SHAPES[1])], np.float32)
    mask = lottery.full_mask(params)
    assert kept(lottery.prune(params, mask, 0.2)) == [1000, 1400]
    assert kept(lottery.prune(params, mask, 0.2, scope="layer")) == [800, 1600]
    for rates in ([0.1, 0.5], [{"kernel": 0.1}, {"kernel": 0.5}], {"*": 0.1, "1/kernel": 0.5}):
        assert kept(lottery.prune(params, mask, rates, scope="layer")) == [900, 1000]


def test_a_layer_of_tiny_weights_keeps_one_and_shows_as_starved():
    params = normal_params()
    params[0]["kernel"] *= 1e-9
    mask = lottery.prune(params, lottery.full_mask(params), 0.5)
    assert kept(mask) == [1, 1499]
    assert np.argmax(mask[0]["kernel"]) == np.argmax(np.abs(params[0]["kernel"]))
    assert ["starved" in line for line in str(lottery.summary(mask)).splitlines()] == [
        True,
        False,
        False,
    ]


def test_a_pruned_weight_never_returns_however_large():
    params = normal_params()
    mask = lottery.prune(params, lottery.full_mask(params), 0.5)
    regrown = jax.tree.map(lambda w, keep: jnp.where(keep, w, np.nan), params, mask)
    later = lottery.prune(regrown, mask, 0.5)
    assert sum(kept(later)) == 750
    assert not any(
        (new & ~old).any() for new, old in zip(*map(jax.tree.leaves, (later, mask)), strict=True)
    )


def test_jit_and_vmap_give_the_eager_masks():
    trials = [normal_params(0), normal_params(1)]
    mask, fractions = lottery.full_mask(trials[0]), np.float32([0.0015, 0.7])  # 4.5 goes to 4
    stacked = jax.tree.map(lambda *w: jnp.stack(w), *trials)
    batched = jax.jit(jax.vmap(lottery.prune, (0, None, 0)))(stacked, mask, fractions)
    for i, (params, fraction, left) in enumerate(zip(trials, fractions, (2996, 900), strict=True)):
        eager = lottery.prune(params, mask, fraction)
        assert sum(kept(eager)) == left
        assert_masks(jax.tree.map(lambda m, i=i: m[i], batched), jax.tree.leaves(eager))


def test_under_jit_nan_ranks_highest():
    params = {"kernel": jnp.array([[np.nan, 3, 1, -np.nan, 2]])}
    mask = jax.jit(lambda p: lottery.prune(p, lottery.full_mask(p), 0.6))(params)
    assert mask["kernel"].tolist() == [[True, False, False, True, False]]


def test_float64_weights_are_ranked_at_full_precision():
    with jax.enable_x64():
        params = {"kernel": jnp.array([[1 + 2e-12, 1 + 1e-12, 1 + 3e-12]])}
        mask = lottery.prune(params, lottery.full_mask(params), 0.3)
    assert mask["kernel"].tolist() == [[True, False, True]]


def test_equal_weights_past_float32s_integers_are_counted_exactly():
    params = {"kernel": jnp.ones((4097, 4099), jnp.bfloat16)}
    mask = np.asarray(lottery.prune(params, lottery.full_mask(params), 0.2)["kernel"]).ravel()
    assert (mask.argmax(), mask.sum()) == (3_358_721, 16_793_603 - 3_358_721)


@given(
    st.lists(st.integers(0, 4 * 10**9), min_size=30, max_size=30), st.floats(0, 1, exclude_max=True)
)
def test_counts_past_32_bits_are_exact(counts, fraction):
    fraction = round(fraction, 15) % 1
    high, low = Total.of(jnp.asarray(np.uint32(counts))).sum().times(digits(fraction))
    assert int(high[0]) * 10_000 + int(low[0]) == round(Fraction(repr(fraction)) * sum(counts))


@pytest.mark.parametrize("scope", ["global", "layer"])
def test_many_small_leaves_that_are_stacked_keep_their_order(scope):
    rng = np.random.default_rng(0)
    weights = [rng.integers(1, 4, [(4, 5), (2, 10), (5, 4 + i)][i % 3]) for i in range(25)]
    for w in weights:
        w.flat[-1] = 4  # each layer's largest, which is spared
    params = [{"kernel": w.astype(np.float32)} for w in weights]
    mask = lottery.prune(params, lottery.full_mask(params), 0.4, scope=scope)
    masks = [np.ravel(keep) for keep in jax.tree.leaves(mask)]
    pools = [range(25)] if scope == "global" else [[i] for i in range(25)]
    for pool in pools:
        values = np.concatenate([weights[i].ravel() for i in pool])
        gone = np.argsort(values, kind="stable")[: round(0.4 * values.size)]
        assert set(np.flatnonzero(~np.concatenate([masks[i] for i in pool]))) == set(gone)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fraction": 80}, "but is 80 .* pass 0.2"),
        ({"fraction": -0.5}, "but is -0.5"),
        ({"fraction": np.nan}, "but is nan"),
        ({"fraction": "0.2"}, "but is '0.2'"),
        ({"fraction": 0.9999}, "3000 survivors cannot be removed"),
        ({"fraction": 0.9996, "scope": "layer"}, "1000 survivors of 0/kernel"),
        ({"fraction": [0.1, 0.2]}, 'needs scope="layer"'),
        ({"fraction": {"0": 0.1}, "scope": "layer"}, "no value for 1/kernel"),
        ({"fraction": {"head": 0.1}, "scope": "layer"}, "names 'head'"),
        ({"scope": "local"}, "but is 'local'"),
        ({"layer_axis": 2}, "layer_axis is 2 for 0/kernel"),
        ({"scores": [{"kernel": jnp.ones(3)}]}, "scores needs a leaf 0/kernel"),
        ({"mask": [None, None]}, "nothing prunable"),
        ({"params": tree([np.ones(SHAPES[0]), np.full(SHAPES[1], np.nan)])}, "1/kernel has a NaN"),
        ({"params": tree([np.ones((3, 3)), np.ones(SHAPES[1])])}, "0/kernel has shape"),
    ],
)
def test_bad_input_is_named(options, message):
    params = normal_params()
    with pytest.raises(ValueError, match=message):
        lottery.prune(
            **{"params": params, "mask": lottery.full_mask(params), "fraction": 0.2} | options
        )


def test_a_layer_too_large_to_count_is_refused_before_allocating():
    huge = {"kernel": jax.ShapeDtypeStruct((70_000, 70_000), jnp.float32)}
    with pytest.raises(ValueError, match="4,900,000,000 weights in a layer"):
        jax.eval_shape(lambda p: lottery.prune(p, lottery.full_mask(p), 0.2), huge)


def test_scores_by_hand():
    params = {"a": jnp.array([[1.0, -2.0]]), "b": jnp.array([[-3.0], [4.0]])}
    # The two paths through the network carry |1 * -3| and |-2 * 4|.
    flow = lottery.synflow_scores(lambda p: jnp.ones((1, 1)) @ p["a"] @ p["b"], params)
    assert flow["a"].tolist() == [[3, 8]] and flow["b"].tolist() == [[3], [8]]
    # The output is -11, so the square's gradient is -22 times the other layer.
    snip = lottery.snip_scores(lambda p: jnp.sum(p["a"] @ p["b"]) ** 2, params)
    assert snip["a"].tolist() == [[66, 176]]
    random = lottery.random_scores(jax.random.key(0), params)
    assert len({*random["a"].ravel().tolist(), *random["b"].ravel().tolist()}) == 4


def test_none_in_a_table_of_names_overrides_the_default():
    params = {"head": {"kernel": jnp.arange(8.0).reshape(2, 4)}}
    mask = lottery.full_mask(params)
    half = lottery.prune(params, mask, 0.5, scope="layer", layer_axis={"*": 0, "head": None})
    assert half["head"]["kernel"].tolist() == [[False] * 4, [True] * 4]
    with pytest.raises(ValueError, match="no value for head/kernel"):
        lottery.prune(params, mask, {"*": 0.5, "head": None}, scope="layer")
