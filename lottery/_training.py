"""The default training function: compiled chunks of steps, with validation between them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import cocob_optax
from cocob_optax._trees import PyTree
from lottery._batches import Arrays, Batches, Stream, batch_length, evaluation_data
from lottery._compaction import compaction_rule
from lottery._jobs import Job, Trained
from lottery._loss import Loss
from lottery._masked import get_mask, masked
from lottery._masks import apply_mask
from lottery._placement import devices_of, on_cpu
from lottery._rewind import rewind
from lottery._settings import check_count
from lottery._survivors import SurvivorState, on_survivors

# Evaluation keeps no activations for a backward pass, so it has room for larger batches.
_EVALUATION_BATCH_FACTOR = 10


class Training(NamedTuple):
    """How every level is trained."""

    loss: Loss
    optimizer: optax.GradientTransformation
    eval_params: Callable[[PyTree, PyTree], PyTree]
    train_data: Arrays | Stream
    validation: Batches
    test: Batches | None
    steps: int
    eval_every: int

    @staticmethod
    def of(
        loss: Loss,
        optimizer: optax.GradientTransformation,
        eval_params: Callable[[PyTree, PyTree], PyTree],
        train_data: Arrays | Stream,
        validation_data: Any,
        test_data: Any,
        batch_size: int,
        steps: int,
        eval_every: int,
    ) -> Training:
        check_count("steps", steps, 1, below=2**31)
        check_count("eval_every", eval_every, 1)
        if not hasattr(optimizer, "update"):
            raise ValueError(f"optimizer is {optimizer!r}. Pass one such as optax.adam(1e-3).")
        size = _EVALUATION_BATCH_FACTOR * batch_size
        validation = evaluation_data("validation_data", validation_data, size)
        test = None if test_data is None else evaluation_data("test_data", test_data, size)
        return Training(
            loss, optimizer, eval_params, train_data, validation, test, steps, eval_every
        )

    @property
    def in_memory(self) -> bool:
        return isinstance(self.train_data, Arrays) and all(
            isinstance(split, list | None) for split in (self.validation, self.test)
        )

    @property
    def arrays(self) -> tuple[PyTree, Batches]:
        """What is read throughout a training: any training arrays, and the validation batches."""
        data = self.train_data
        return data.tree if isinstance(data, Arrays) else None, self.validation

    def metric_names(self, params: PyTree, state: PyTree) -> list[str]:
        evaluate = functools.partial(self.loss, key=jax.random.key(0), training=False)
        return list(jax.eval_shape(evaluate, params, next(iter(self.validation)), state)[1][0])


class _Carry(NamedTuple):
    params: PyTree
    state: PyTree
    opt_state: PyTree
    step: Array


def seed_from(key: Array) -> int:
    return int(jax.random.bits(key, dtype=jnp.uint32)) >> 1


def compiled_training(training: Training, mask: PyTree) -> Callable[[Job], Trained]:
    """Masks, keys and step numbers are all arguments, so one compilation serves every job.

    Only a level that is long and sparse enough to gain from compact state compiles again.
    """
    loss, optimizer, eval_params, train_data, _, test, steps, eval_every = training
    whole_tx = masked(optimizer, mask)

    def survivors_tx(mask: PyTree) -> optax.GradientTransformationExtraArgs:
        return masked(on_survivors(optax.with_extra_args_support(optimizer), mask), mask)

    compact_tx = survivors_tx(mask)  # its update serves any mask
    compact_pays = compaction_rule(optimizer, steps)

    def take_step(carry: _Carry, batch: PyTree, key: Array) -> _Carry:
        def objective(params: PyTree) -> Any:
            return loss(params, batch, carry.state, jax.random.fold_in(key, carry.step), True)

        (value, (_, state)), grads = jax.value_and_grad(objective, has_aux=True)(carry.params)
        tx = compact_tx if isinstance(carry.opt_state.inner_state, SurvivorState) else whole_tx
        # The extra arguments serve line searches, Polyak steps and plateau schedules.
        updates, opt_state = tx.update(
            grads,
            carry.opt_state,
            carry.params,
            value=value,
            grad=grads,
            value_fn=lambda p: objective(p)[0],
        )
        return _Carry(optax.apply_updates(carry.params, updates), state, opt_state, carry.step + 1)

    one_step = jax.jit(take_step, donate_argnums=0)

    @jax.jit(donate_argnums=0)
    def indexed_step(carry: _Carry, data: PyTree, indices: Array, key: Array) -> _Carry:
        return take_step(carry, jax.tree.map(lambda x: x[indices], data), key)

    @jax.jit(donate_argnums=0)
    def chunk(carry: _Carry, data: PyTree, indices: Array, length: int, key: Array) -> _Carry:
        return jax.lax.fori_loop(
            0, length, lambda i, c: indexed_step(c, data, indices[i], key), carry
        )

    @functools.cache
    def beside(devices: frozenset) -> tuple[PyTree, Batches]:
        """The arrays that every job reads, moved once to a device that trains."""
        trees = training.arrays
        if len(devices) > 1 or not training.in_memory or devices == devices_of(trees):
            return trees
        # On the default device, but not tied to it: jit would tie the weights too.
        return jax.tree.map(lambda x: x if x.committed else jnp.array(x), trees)

    loops_are_slow: list[bool] = []  # found out once, from the first job

    def advance(carry: _Carry, data: PyTree, source: Iterator, length: int, key: Array) -> _Carry:
        batches = itertools.islice(source, length)
        if isinstance(train_data, Stream):
            return functools.reduce(lambda c, batch: one_step(c, batch, key), batches, carry)
        rows = np.stack(list(batches))
        if not loops_are_slow:
            # XLA's CPU backend runs a convolution's gradient 10 to 50 times slower inside a loop.
            program = str(indexed_step.trace(carry, data, rows[0], key).jaxpr)
            loops_are_slow.append(on_cpu(carry.params) and "conv_general_dilated" in program)
        if loops_are_slow[0]:
            return functools.reduce(lambda c, row: indexed_step(c, data, row, key), rows, carry)
        # A short chunk is padded to the usual shape.
        return chunk(
            carry, data, np.resize(rows, (min(eval_every, steps), rows.shape[1])), length, key
        )

    @jax.jit
    def snapshot(carry: _Carry) -> tuple[PyTree, PyTree]:
        params = apply_mask(eval_params(carry.opt_state, carry.params), get_mask(carry.opt_state))
        return jax.tree.map(jnp.array, (params, carry.state))  # copies, as the carry gets donated

    @jax.jit
    def measure(model: tuple[PyTree, PyTree], batch: PyTree) -> dict[str, Array]:
        return loss(model[0], batch, model[1], jax.random.key(0), False)[1][0]

    def evaluate(model: tuple[PyTree, PyTree], split: str, batches: Batches) -> dict[str, float]:
        rows, lengths = zip(*((measure(model, b), batch_length(b)) for b in batches), strict=True)
        rows = jax.device_get(rows)
        return {
            f"{split}_{name}": float(
                np.average([float(row[name]) for row in rows], weights=lengths)
            )
            for name in rows[0]
        }

    def train(job: Job) -> Trained:
        order_key, key = jax.random.split(job.key)
        seed = seed_from(order_key)
        if isinstance(train_data, Arrays):
            source = train_data.indices(seed, job.start_step)
        else:
            source = train_data.endless(seed)
        compact = eval_params is cocob_optax.eval_params and compact_pays(job.params, job.mask)
        tx = survivors_tx(job.mask) if compact else whole_tx
        params, opt_state = rewind(job.params, job.mask, tx, step=job.start_step)
        carry = _Carry(params, job.state, opt_state, jnp.int32(job.start_step))

        data, own_validation = beside(devices_of(params))

        first_check = (job.start_step // eval_every + 1) * eval_every
        check_steps = {*range(first_check, steps, eval_every), steps}
        stops = sorted({job.start_step, job.keep_step or steps, *check_steps})
        checks: list[dict[str, float]] = []
        model = best_model = best = rewind_point = None
        for step, check in itertools.pairwise(stops):
            carry = advance(carry, data, source, check - step, key)
            model = snapshot(carry)
            if check == job.keep_step:
                rewind_point = model
            if check not in check_steps:
                continue
            checks.append({"step": check, **evaluate(model, "validation", own_validation)})
            validation_loss = checks[-1]["validation_loss"]
            if not math.isfinite(validation_loss):
                raise job.diverged(f"the validation loss is {validation_loss} at step {check}")
            if best is None or validation_loss < best["validation_loss"]:
                best, best_model = checks[-1], model
            job.report_step(check)
        assert model and best and best_model

        # Test data plays no part in any choice, so it is read only here.
        final = checks[-1] | (evaluate(model, "test", test) if test else {})
        early = best | (evaluate(best_model, "test", test) if test else {})
        metrics = {f"early_stop_{name}": value for name, value in early.items()}
        metrics |= {f"final_{name}": value for name, value in final.items() if name != "step"}
        curves = {name: [check[name] for check in checks] for name in best}
        return Trained(model[0], model[1], metrics, curves, rewind_point)

    return train
