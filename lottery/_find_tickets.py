"""`find_tickets`: checks its arguments, and assembles a search from them."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import optax
from jax import Array

import cocob_optax
from cocob_optax._trees import PyTree
from lottery import _fingerprints as fingerprint
from lottery._batches import Stream, training_data
from lottery._init import check_trainable, check_varies, with_state
from lottery._jobs import DivergedError, Job, Trained
from lottery._loss import Loss
from lottery._masks import Prunable, as_names, full_mask
from lottery._next_mask import mask_chooser
from lottery._placement import template
from lottery._pruning import Scope, check_request
from lottery._results import Criterion, Level
from lottery._round import Plan
from lottery._run_folder import RunFolder
from lottery._search import Draw, Progress, Search, key_for
from lottery._settings import Control, Extent, Method, Procedure, Score, check_count
from lottery._shuffling import shuffled_mask
from lottery._side_by_side import choose_lanes
from lottery._stores import MemoryStore
from lottery._structures import Structure, tilings
from lottery._training import Training, compiled_training

DEFAULT_ROUNDS = 10


def find_tickets(
    init: Callable[[Array], PyTree],
    loss: Callable | None = None,
    train_data: Any = None,
    validation_data: Any = None,
    test_data: Any = None,
    *,
    steps: int | None = None,
    batch_size: int = 60,
    eval_every: int = 100,
    optimizer: optax.GradientTransformation | None = None,
    eval_params: Callable[[PyTree, PyTree], PyTree] = cocob_optax.eval_params,
    train: Callable[[Job], Trained] | None = None,
    has_state: bool = False,
    method: Method = "reset",
    rewind_step: int = 0,
    fraction: PyTree = 0.2,
    scope: Scope = "global",
    structure: Structure | None = None,
    prunable: Prunable | None = None,
    exclude: Iterable[str] = (),
    layer_axis: PyTree = None,
    score: Score | Callable[[PyTree, PyTree, Array], PyTree] = "magnitude",
    forward: Callable | None = None,
    rounds: int | None = None,
    sparsity: float | None = None,
    stop_below_dense: bool = False,
    metric: str | None = None,
    higher_is_better: bool | None = None,
    tolerance: float = 0.0,
    controls: Iterable[Control] = ("reinit",),
    control_levels: Iterable[int] | None = None,
    trials: int = 1,
    seed: int = 0,
    devices: Sequence[Any] | None = None,
    out: str | os.PathLike | None = None,
    tags: Mapping[str, Any] | None = None,
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> list[Level]:
    """Trains, prunes, rewinds and repeats. Returns each trial's levels, the dense one first.

    Args:
        init: `key -> params`, or `key -> (params, state)` for a model with state.
        loss: `(params, batch) -> loss` or `(loss, metrics)`. It is also given `key`, `state` and
            `training` if it names them. With `state` it returns `(loss, metrics, state)`.
        train_data: A tuple or dict of arrays; an iterable of batches; or `seed -> iterable`.
        validation_data: The same. It decides the early-stop step and which tickets match.
        test_data: The same, and optional. It is only reported.
        steps: The length of one training.
        batch_size: For arrays. Evaluation takes up to ten times as many examples at once.
        eval_every: Steps between validations, and so the length of a compiled chunk.
        optimizer: Any Optax optimizer. `cocob_plus` by default.
        eval_params: `(opt_state, params) -> ` the weights to evaluate and prune.
        train: Your own `Job -> Trained`, in place of `loss`, the data and the five above.
        has_state: Whether `init` returns a state too. Implied by a loss that names `state`.
        method: "reset" rewinds the weights each round. "one_shot" makes every mask from the
            dense network. "continue" prunes a network that goes on training, and trains each
            level's ticket beside it. "lr_rewind" keeps the weights and restarts the optimizer.
        rewind_step: Rewind to this step of the dense training, not to its start.
        fraction: As in `prune`, for each round.
        scope: As in `prune`.
        structure: As in `prune`.
        prunable: As in `full_mask`.
        exclude: As in `full_mask`.
        layer_axis: As in `prune`.
        score: A name, or `(trained_params, rewound_params, key) -> scores`. The lowest go.
        forward: For SynFlow, `(params, batch) -> outputs`. It may name `state`.
        rounds: The last level. 10 if nothing else would stop the search.
        sparsity: Stop at the first level with this share of the weights pruned.
        stop_below_dense: Stop at the first ticket that does not match the dense network.
        metric: What a ticket must match. "accuracy" if there is one, or else "loss".
        higher_is_better: Needed for any other metric.
        tolerance: How much worse than the dense network still counts as a match.
        controls: "reinit" trains the mask on new weights, "random_mask" the weights under a
            random mask with the same count in each layer.
        control_levels: The levels that get controls. All pruned ones by default.
        trials: Repeats of the whole search, each with its own seed.
        seed: The same seed gives the same results.
        devices: Train trials and controls side by side, one on each, as with
            `jax.local_devices()`. To spread one model over devices, shard it in `init`.
        out: A run folder. The same call resumes it, and more rounds, trials or controls extend it.
        tags: Your own settings, for the run folder to record and compare.
        on_progress: Called with a `Progress` after each chunk, possibly from another thread.

    Raises:
        DivergedError: A training reached NaN or infinity.
    """
    if rounds is None and sparsity is None and not stop_below_dense:
        rounds = DEFAULT_ROUNDS
    controls = tuple(dict.fromkeys(as_names(controls)))
    control_levels = None if control_levels is None else tuple(control_levels)
    procedure = Procedure(method, rewind_step, fraction, scope, layer_axis, score, seed, structure)
    extent = Extent(rounds, sparsity, stop_below_dense, trials, controls, control_levels)
    criterion = Criterion(metric, higher_is_better, tolerance)
    check_count("batch_size", batch_size, 1)
    objective = None if loss is None else Loss(loss)
    data = None if train_data is None else training_data(train_data, batch_size)
    next_mask = mask_chooser(procedure, objective, data, forward)

    init_model = with_state(init, has_state or bool(objective and objective.names("state")))
    params, state = init_model(key_for(seed, 0, Draw.INIT))
    mask = full_mask(params, prunable, exclude=exclude)
    masks, _, layer_axes = check_request(params, mask, fraction, scope, layer_axis)
    axes = dict(zip(masks, layer_axes, strict=True))
    tiles = tilings(structure, params, masks, axes) if structure else ()
    by_layer = Plan.of(axes, structure, tiles, pooled=False, magnitude=True)
    if "reinit" in controls:
        check_varies(params, init_model(key_for(seed, 0, Draw.INIT, 1))[0], masks)

    training = None
    if train is None:
        if objective is None or data is None or validation_data is None or steps is None:
            raise ValueError(
                "find_tickets needs `loss`, `train_data`, `validation_data` and `steps`, or else "
                "your own training function as `train`."
            )
        check_trainable(params)
        optimizer = cocob_optax.cocob_plus() if optimizer is None else optimizer
        training = Training.of(
            objective,
            optimizer,
            eval_params,
            data,
            validation_data,
            test_data,
            batch_size,
            steps,
            eval_every,
        )
        check_count("rewind_step", rewind_step, 0, below=steps)
        if metric not in (None, *(measured := training.metric_names(params, state))):
            raise ValueError(f"metric is {metric!r}, but the loss function measures {measured}.")
        train = compiled_training(training, mask)
    elif optimizer is not None or validation_data is not None or test_data is not None:
        raise ValueError(
            "With your own `train`, the search would not use `optimizer`, `validation_data` or "
            "`test_data`. Leave them out, and use them inside that function."
        )

    # Nothing says that a user's loader, or training function, is safe to call from two threads.
    threads_safe = training.in_memory if training else len(devices or ()) > 1
    threads_safe &= not isinstance(data, Stream)
    others = state, training.arrays if training and training.in_memory else None
    lanes = choose_lanes(devices, params, others, threads_safe=threads_safe)

    store, writing = MemoryStore(), contextlib.nullcontext()
    if out is not None:
        settings = fingerprint.of_search(procedure, params, state, mask)
        settings |= {"steps": steps, "tags": dict(tags or {})}
        if training:
            settings |= fingerprint.of_training(training, params, state)
        else:
            settings["train"] = fingerprint.of_function(train)
        store = RunFolder(out)
        plan = {"extent": dataclasses.asdict(extent), "criterion": dataclasses.asdict(criterion)}
        writing = store.writing(settings, plan)

    search = Search(
        init=init_model,
        like=template((params, state)),
        dense_mask=mask,
        shuffled=functools.partial(shuffled_mask, by_layer),
        train=train,
        next_mask=next_mask,
        procedure=procedure,
        extent=extent,
        criterion=criterion,
        store=store,
        on_progress=on_progress,
        lanes=lanes,
    )
    del params, state
    levels: list[Level] = []
    with writing:
        try:
            search.run(levels.append)
        except DivergedError as error:
            error.levels = levels
            raise
        finally:
            levels.sort(key=lambda level: (level.trial, level.level))
    return levels
