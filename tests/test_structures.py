"""Structured pruning, by itself and in the search."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st
from references import pruned

import lottery
from lottery import Blocks, NOfM, Slices, Units

seeds = st.integers(0, 2**31)


def layers(**kernels):
    return {name: {"kernel": jnp.asarray(w, jnp.float32)} for name, w in kernels.items()}


def cut(params, fraction, structure, **options):
    mask = lottery.full_mask(params)
    mask = lottery.prune(params, mask, fraction, structure=structure, **options)
    return [np.asarray(keep) for keep in jax.tree.leaves(mask)]


@given(seeds, st.sampled_from([0.1, 0.5, 0.7]))
def test_blocks_agree_with_sorting_their_means(seed, fraction):
    rng = np.random.default_rng(seed)
    weights = [rng.integers(-3, 4, shape) for shape in [(4, 8), (3, 6, 4)]]  # with ties
    means = [
        abs(w).reshape(*w.shape[:-2], -1, 2, w.shape[-1] // 4, 4).mean((-3, -1)) for w in weights
    ]
    tiles = pruned(means, [np.ones(m.shape, bool) for m in means], round(fraction * 13))
    found = cut(layers(a=weights[0], b=weights[1]), fraction, Blocks(2, 4))
    for keep, expected in zip(found, tiles, strict=True):
        np.testing.assert_array_equal(keep, expected.repeat(2, -2).repeat(4, -1))


@given(seeds)
def test_two_of_four_keeps_the_largest_whether_at_once_or_in_rounds(seed):
    weights = np.random.default_rng(seed).integers(-3, 4, (3, 8, 5))
    ranks = abs(weights).reshape(3, 2, 4, 5).argsort(2, stable=True).argsort(2)
    params, expected = layers(a=weights), (ranks >= 2).reshape(3, 8, 5)
    np.testing.assert_array_equal(cut(params, 0.5, NOfM(2, 4))[0], expected)
    mask, counts = lottery.full_mask(params), []
    for _ in range(3):
        mask = lottery.prune(params, mask, 0.25, structure=NOfM(2, 4), strict=False)
        counts.append(int(mask["a"]["kernel"].sum()))
    assert counts == [90, 68, 60]
    np.testing.assert_array_equal(mask["a"]["kernel"], expected)


def test_two_of_four_runs_along_the_inputs_of_each_layout():
    rng = np.random.default_rng(0)
    params = {
        "conv": {"weight": rng.random((2, 4, 3, 3))},
        "query": {"kernel": rng.random((4, 4, 2))},
    }
    mask = jax.tree.map(lambda w: np.ones(w.shape, bool), params)
    mask = jax.jit(lambda p: lottery.prune(p, mask, 0.5, structure=NOfM(2, 4)))(params)
    assert (mask["conv"]["weight"].sum(1) == 2).all()
    assert (mask["query"]["kernel"].sum(0) == 2).all()


def test_slices_along_an_axis_and_in_stacked_layers():
    params = layers(a=[[1, 4], [-9, 3]])
    assert cut(params, 0.5, Slices())[0].tolist() == [[True, False]] * 2
    assert cut(params, 0.5, Slices(0))[0].tolist() == [[False] * 2, [True] * 2]
    stacked = layers(a=[[[1, 2]], [[8, 7]]])
    keep = cut(stacked, 0.5, Slices(), scope="layer", layer_axis=0)[0]
    assert keep.tolist() == [[[False, True]], [[True, False]]]


def test_units_take_the_weights_that_read_them_and_spare_the_outputs():
    params = layers(a=[[3, 1, -2, 0.5]], b=np.ones((4, 2)))
    made, read = cut(params, 0.5, Units(["a", "b"]))
    assert made.tolist() == [[True, False, True, False]]
    assert read.tolist() == [[True] * 2, [False] * 2] * 2


def test_a_unit_is_not_marked_down_for_inputs_that_were_pruned():
    params = layers(a=[[1, 4, 7]], b=np.tile([5, 6], (3, 1)), c=np.ones((2, 1)))
    mask, units = lottery.full_mask(params), Units(["a", "b", "c"])
    for fraction in (0.2, 0.25):  # one unit each
        mask = lottery.prune(params, mask, fraction, structure=units)
    assert mask["a"]["kernel"].tolist() == [[False, False, True]]
    assert mask["b"]["kernel"][2].all()


@pytest.mark.parametrize(
    ("structure", "fraction", "message"),
    [
        (Blocks(4, 4), 0.5, r"b/kernel has shape \(8, 2\).*not a multiple of 4"),
        (NOfM(4, 8), 0.5, r"a/kernel has shape \(4, 8\).*not a multiple of 8"),
        (NOfM(2, 4), 0.6, r"past NOfM\(n=2, m=4\)"),
        (Slices(2), 0.5, "a/kernel.*no such axis"),
        (Units(["b", "a"]), 0.5, "a/kernel.*does not fit the 2 units of b/kernel"),
        (Units(["a", "c"]), 0.5, "names 'c'"),
        (Units(["a"]), 0.5, "must start with one layer and end with another"),
        (Units(["a", "b"], ["a", "b"]), 0.5, "a/kernel has the same place in two chains"),
        ("2:4", 0.5, "Pass lottery.Units"),
    ],
)
def test_misfits_are_named(structure, fraction, message):
    with pytest.raises(ValueError, match=message):
        cut(layers(a=np.ones((4, 8)), b=np.ones((8, 2))), fraction, structure)


@pytest.mark.parametrize("structure", [Slices(), NOfM(1, 2)])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_broken_weight_is_refused(structure, bad):
    with pytest.raises(ValueError, match="a/kernel has a NaN"):
        cut(layers(a=[[1, bad], [2, 3]]), 0.5, structure)


def test_the_search_and_its_random_control_keep_the_structure(tmp_path):
    masks = {}

    def train(job):
        masks[job.level, job.branch] = jax.tree.map(np.asarray, job.mask)
        return toy.doubling_train(job)

    options = {"train": train, "controls": ["random_mask"], "out": tmp_path}
    toy.own_search(structure=Units(["hidden", "output"]), **options)
    for branch in ("ticket", "random_mask"):
        made, read = jax.tree.leaves(masks[2, branch])
        assert made[0].sum() == 4  # 8 units, then 6, then 6 - round(1.5)
        assert (made == made[0]).all() and (made[0] == read.T).all()
    assert (masks[2, "ticket"]["hidden"]["kernel"] != made).any()
    with pytest.raises(ValueError, match=r"structure was .*Units.* and is now 'Slices"):
        toy.own_search(structure=Slices(), **options)

    options |= {"out": None, "exclude": ["hidden"], "rounds": 9}
    assert [x.remaining for x in toy.own_search(structure=NOfM(2, 4), **options)] == [
        1,
        0.75,
        0.5625,
        0.5,
    ]
    assert (masks[3, "random_mask"]["output"]["kernel"].reshape(2, 4, 2).sum(1) == 2).all()
