"""When a level of the search gains more from compact state than compiling again costs."""

from collections.abc import Callable

import jax
import optax

from cocob_optax._trees import PyTree
from lottery._element_wise import is_element_wise
from lottery._placement import on_one_cpu
from lottery._summary import summary

# Rough costs on a CPU, from benchmarks/_compact_state.py. Fixed, not timed, so that a resumed
# search makes the same choices.
_SECONDS_A_STATE_BYTE = 0.08e-9
_SECONDS_A_SURVIVOR = 6e-9
_SECONDS_A_WEIGHT = 0.5e-9  # to spread the updates out again
_COMPILE_SECONDS_A_LEAF = 0.5


def compaction_rule(
    optimizer: optax.GradientTransformation, steps: int
) -> Callable[[PyTree, PyTree], bool]:
    element_wise: list[bool] = []  # found out once, and only if it matters

    def pays(params: PyTree, mask: PyTree) -> bool:
        counts, state = summary(mask), jax.tree.leaves(jax.eval_shape(optimizer.init, params))
        state_bytes = sum(x.size * x.dtype.itemsize for x in state)
        dead_bytes = state_bytes * (counts.total - counts.kept) / optax.tree.size(params)
        saved = dead_bytes * _SECONDS_A_STATE_BYTE - counts.kept * _SECONDS_A_SURVIVOR
        saved -= counts.total * _SECONDS_A_WEIGHT
        cost = _COMPILE_SECONDS_A_LEAF * len(jax.tree.leaves(params))
        if steps * saved <= cost or not on_one_cpu(params):
            return False
        if not element_wise:
            element_wise.append(is_element_wise(optimizer, params, mask, steps))
        return element_wise[0]

    return pays
