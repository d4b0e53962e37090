"""The ways to search, followed by hand through a training function that only doubles weights."""

import functools
import gc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy
from references import pruned

import lottery


def kernels(tree):
    return [np.asarray(tree[name]["kernel"]) for name in ("hidden", "output")]


def kept(level):
    return lottery.summary(level.mask).kept


def scaled(level, factor, mask):
    return lottery.apply_mask(jax.tree.map(lambda w: factor * w, level.params), mask)


def recorded(train=toy.doubling_train, **options):
    jobs = {}

    def recording(job):
        jobs[job.trial, job.level, job.branch] = job
        return train(job)

    return toy.own_search(train=recording, **options), jobs


def with_state(key):
    return toy.init(key), jnp.float32(0)


def scrambling_train(job):
    """Each level's result ranks the weights in another order."""
    noise = lottery.random_scores(job.key, job.params)
    return lottery.Trained(jax.tree.map(jnp.multiply, job.params, noise))


def test_resetting_goes_back_to_the_initial_weights_and_state():
    levels, jobs = recorded(init=with_state, has_state=True)
    assert [kept(level) for level in levels] == [56, 42, 32]
    assert [level.remaining for level in levels] == [1, 42 / 56, 32 / 56]
    for level in levels:
        job = jobs[0, level.level, "ticket"]
        chex.assert_trees_all_equal(job.params, level.params, scaled(levels[0], 1, level.mask))
        chex.assert_trees_all_equal(level.trained_params, scaled(levels[0], 2, level.mask))
        assert (job.state, job.start_step, level.trained_state) == (0, 0, 100)


def test_late_rewinding_goes_back_to_step_k():
    levels, jobs = recorded(init=with_state, has_state=True, rewind_step=7)
    job = jobs[0, 2, "ticket"]
    chex.assert_trees_all_equal(job.params, scaled(jobs[0, 0, "ticket"], 1.5, levels[2].mask))
    assert (job.state, job.start_step, levels[2].trained_state) == (7, 7, 100)
    assert jobs[0, 2, "reinit"].start_step == jobs[0, 2, "reinit"].state == 0


def test_learning_rate_rewinding_keeps_the_trained_weights():
    levels, jobs = recorded(init=with_state, has_state=True, method="lr_rewind")
    job = jobs[0, 2, "ticket"]
    chex.assert_trees_all_equal(job.params, scaled(levels[0], 4, levels[2].mask))
    assert (job.state, job.start_step) == (200, 0)


@pytest.mark.parametrize(
    ("method", "source"),
    [
        ("reset", (0, 1, "ticket")),
        ("one_shot", (0, 0, "ticket")),
        ("continue", (0, 1, "continued")),
    ],
)
def test_each_method_prunes_the_right_weights(method, source):
    levels, jobs = recorded(scrambling_train, method=method)
    sizes = list(map(abs, kernels(scrambling_train(jobs[source]).params)))
    chex.assert_trees_all_equal(kernels(levels[2].mask), pruned(sizes, kernels(levels[1].mask), 10))
    chex.assert_trees_all_equal(levels[2].params, scaled(levels[0], 1, levels[2].mask))


def test_continued_training_goes_on_from_its_own_weights():
    levels, jobs = recorded(method="continue")
    chex.assert_trees_all_equal(
        jobs[0, 2, "continued"].params, scaled(levels[0], 4, levels[2].mask)
    )


def test_controls_at_chosen_levels():
    levels, jobs = recorded(controls=("reinit", "random_mask"), control_levels=[2])
    assert [list(level.branches) for level in levels] == [
        ["ticket"],
        ["ticket"],
        ["ticket", "reinit", "random_mask"],
    ]
    ticket, reinit, shuffled = (jobs[0, 2, branch] for branch in levels[2].branches)
    for own, new, keep in zip(
        kernels(ticket.params), kernels(reinit.params), kernels(ticket.mask), strict=True
    ):
        np.testing.assert_array_equal(own != new, keep)
    assert lottery.summary(shuffled.mask) == lottery.summary(ticket.mask)
    assert not np.array_equal(kernels(shuffled.mask)[0], kernels(ticket.mask)[0])
    chex.assert_trees_all_equal(shuffled.params, scaled(levels[0], 1, shuffled.mask))


def test_trials_and_seeds_all_differ():
    levels = toy.own_search(trials=2, rounds=0) + toy.own_search(trials=2, rounds=0, seed=1)
    assert [level.trial for level in levels] == [0, 1, 0, 1]
    assert len({kernels(level.params)[0].tobytes() for level in levels}) == 4


def test_a_rate_for_each_layer_and_layers_left_out():
    counts = (
        toy.own_search(scope="layer", fraction={"hidden": 0.5, "output": 0.25})[2]
        .branches["ticket"]
        .leaves
    )
    assert counts == {"hidden/kernel": [10, 40], "output/kernel": [9, 16]}
    assert toy.own_search(exclude=["output"], rounds=1)[1].mask["output"]["kernel"] is None


def test_the_ways_to_stop():
    assert [kept(level) for level in toy.own_search(rounds=None, sparsity=0.5)] == [56, 42, 32, 24]
    assert kept(toy.own_search(rounds=99, fraction=0.9)[-1]) == 2  # one a layer: no more can go
    levels = toy.own_search(rounds=None, stop_below_dense=True)
    assert [level.metrics["validation_accuracy"] for level in levels[-2:]] == [1, 0]
    assert lottery.winning_ticket(levels) is levels[-2]


def test_the_winner_is_judged_on_validation_data_only():
    def train(job):
        metrics = {
            "validation_perplexity": [5, 6, 4.9, 5.2][job.level],
            "test_perplexity": -job.level,
        }
        return lottery.Trained(job.params, metrics=metrics)

    winner = functools.partial(
        lottery.winning_ticket, toy.own_search(train=train, rounds=3), metric="perplexity"
    )
    assert winner(higher_is_better=False).level == 2
    assert winner(higher_is_better=False, tolerance=0.25).level == 3
    with pytest.raises(ValueError, match="pass higher_is_better"):
        winner()


def test_the_winner_follows_the_searchs_criterion_and_needs_every_trial():
    def train(job):
        f1 = [[5, 4, 9, 9], [5, 7, 9, 9], [5, 6, 9, 9]][job.trial][job.level]
        return lottery.Trained(job.params, metrics={"validation_f1": f1, "validation_loss": f1})

    criterion = {"metric": "f1", "higher_is_better": True, "stop_below_dense": True}
    winner = lottery.winning_ticket(toy.own_search(train=train, rounds=3, trials=3, **criterion))
    assert (winner.trial, winner.level) == (1, 1)  # trial 0 stopped there


def test_own_and_random_scores():
    largest_go = toy.own_search(
        score=lambda trained, start, key: jax.tree.map(lambda w: -abs(w), start)
    )
    sizes = [-abs(w) for w in kernels(largest_go[0].params)]
    chex.assert_trees_all_equal(
        kernels(largest_go[1].mask), pruned(sizes, kernels(largest_go[0].mask), 14)
    )
    random, magnitude = toy.own_search(score="random")[2], toy.own_search()[2]
    assert kept(random) == 32
    assert not np.array_equal(kernels(random.mask)[0], kernels(magnitude.mask)[0])


def test_snip_scores_the_initial_weights():
    levels = toy.own_search(score="snip", loss=toy.loss, train_data=toy.TRAIN, batch_size=120)
    grads = jax.grad(lambda p: toy.loss(p, toy.TRAIN)[0])(levels[0].params)
    scores = [abs(w * g) for w, g in zip(kernels(levels[0].params), kernels(grads), strict=True)]
    chex.assert_trees_all_equal(
        kernels(levels[2].mask), pruned(scores, kernels(levels[0].mask), 24)
    )


def test_synflow_scores_again_after_each_small_step():
    levels = toy.own_search(
        score="synflow", forward=toy.forward, train_data=toy.TRAIN, rounds=1, fraction=0.75
    )
    weights, full = list(map(abs, kernels(levels[0].params))), kernels(levels[0].mask)
    masks = full
    for step in range(1, 21):
        first, second = (w * keep for w, keep in zip(weights, masks, strict=True))
        flows = [first * second.sum(1), second * first.sum(0)[:, None]]
        masks = pruned(flows, full, round(56 * (1 - 0.25 ** (step / 20))))
    chex.assert_trees_all_equal(kernels(levels[1].mask), masks)


def test_device_memory_stays_flat():
    alive = []

    def count(progress):
        if progress.result and progress.branch == "ticket":
            gc.collect()
            alive.append(len(jax.live_arrays()))

    toy.own_search(rounds=6, on_progress=count)
    assert alive[6] <= alive[2]


def test_divergence_names_the_level_and_keeps_earlier_ones():
    def train(job):
        return lottery.Trained(
            jax.tree.map(lambda w: w * (np.nan if job.level == 2 else 1), job.params)
        )

    with pytest.raises(
        lottery.DivergedError, match="level 2, branch ticket: hidden/bias"
    ) as caught:
        toy.own_search(train=train)
    assert [level.level for level in caught.value.levels] == [0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "rewind"}, "one of reset, one_shot, continue, lr_rewind, but is 'rewind'"),
        ({"score": "size"}, "score must be one of"),
        ({"score": "snip"}, "needs `loss`"),
        ({"score": "synflow"}, "forward"),
        ({"controls": ["random"]}, "reinit, random_mask"),
        ({"control_levels": [3]}, "from 1 to 2, but is 3"),
        ({"rounds": -1}, "rounds must be"),
        ({"trials": 0}, "trials must be"),
        ({"sparsity": 95}, "pass 0.95"),
        ({"fraction": 20}, "pass 0.2"),
        ({"init": toy.init(jax.random.key(0))}, "init must be a function"),
        ({"init": lambda key: toy.init(jax.random.key(0))}, "same weights for any key"),
        ({"has_state": True}, r"must return \(params, state\)"),
        ({"init": lambda key: {"act": jax.nn.relu}}, "act is a custom_jvp.*eqx.partition"),
        ({"train": scrambling_train, "rewind_step": 3}, "rewind_point="),
        ({"train": None}, "needs `loss`"),
        ({"validation_data": toy.VALIDATION}, "would not use"),
        ({"train": lambda job: job.params}, "Return lottery.Trained"),
        ({"train": lambda job: lottery.Trained({})}, "is absent where it was"),
        (
            {"train": lambda job: lottery.Trained(jax.tree.map(jnp.cos, job.params))},
            "left pruned weights",
        ),
        (
            {"train": lambda job: lottery.Trained(job.params, metrics={"=1+1": 0})},
            "cannot be named",
        ),
        ({"train": scrambling_train, "stop_below_dense": True}, "measured nothing"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        toy.own_search(**options)
