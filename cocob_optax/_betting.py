"""The game that every coin-betting optimizer plays, one gambler to a weight.

A gambler's coin is the negative gradient divided by a scale L, and its bet is the weight's
distance from its anchor. The optimizers differ only in their `Strategy`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from cocob_optax._settings import decay_per_leaf, per_leaf
from cocob_optax._trees import (
    PyTree,
    accumulators,
    leaves_by_path,
    matching_params,
    params_with_gradients,
)

_NO_DECAY = decay_per_leaf(0, None)


class BettingState(NamedTuple):
    """The state of a coin-betting optimizer. All but `count` are shaped like the parameters.

    The last three are in units of `scale`, so no size of gradient can overflow or flush them.
    """

    count: Array
    anchor: PyTree  # w1: the weights at the first update
    scale: PyTree  # L
    coin_sum: PyTree  # theta / L
    abs_coin_sum: PyTree  # (sum of |c|) / L
    wealth: PyTree  # (L + reward) / L


class Gambler(NamedTuple):
    """All that is known about one leaf during a step."""

    count: Array
    anchor: Array
    scale: Array
    coin_sum: Array
    abs_coin_sum: Array
    wealth: Array
    param: Array
    raw_grad: Array
    setting: Array  # the strategy's own number: alpha, or the bound
    weight_decay: Array | None

    def widen(self, x: Any) -> Array:
        return jnp.asarray(x).astype(self.wealth.dtype)

    @property
    def grad(self) -> Array:
        if self.weight_decay is None:
            return self.widen(self.raw_grad)
        return self.widen(self.raw_grad) + self.widen(self.weight_decay) * self.widen(self.param)


class Strategy(NamedTuple):
    next_scale: Callable[[Gambler], Array]
    fraction: Callable[[Gambler], Array]  # the signed share of its wealth that a gambler bets
    # (gambler, winnings, the most that its bet could lose, old scale / new scale) -> wealth
    settle: Callable[[Gambler, Array, Array, Array], Array]


def betting_optimizer(
    strategy: Strategy,
    setting_name: str,
    setting: PyTree,
    *,
    initial_wealth: jax.typing.ArrayLike = 1.0,
    weight_decays: Callable[[PyTree], list[Any]] = _NO_DECAY,
) -> optax.GradientTransformationExtraArgs:
    """`setting` is a prefix of the parameter tree."""

    def init(params: PyTree) -> BettingState:
        arrays = (accumulators(params, fill) for fill in (0, 0, 0, 0, initial_wealth))
        return BettingState(jnp.zeros((), jnp.int32), *arrays)

    def update(
        updates: PyTree, state: BettingState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, BettingState]:
        params = params_with_gradients(updates, params, "A coin-betting optimizer")
        settings = per_leaf(setting_name, setting, params)
        return _step(strategy, updates, state, params, settings, weight_decays(params))

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]


# Compiled here so that a call outside jit does not compile its conditionals each time.
@functools.partial(jax.jit, static_argnums=0)
def _step(
    strategy: Strategy,
    grads: PyTree,
    state: BettingState,
    params: PyTree,
    settings: list[Array],
    weight_decays: list[Array | None],
) -> tuple[PyTree, BettingState]:
    matching_params(leaves_by_path(state.anchor), leaves_by_path(params))
    param_leaves, structure = jax.tree.flatten(params)
    grad_leaves = structure.flatten_up_to(grads)
    columns = [structure.flatten_up_to(column) for column in state[1:]]
    # Anchoring at the first update, not in `init`, keeps weights that were loaded in between.
    columns[0] = lax.cond(
        state.count == 0,
        lambda: [jnp.astype(w, old.dtype) for w, old in zip(param_leaves, columns[0], strict=True)],
        lambda: columns[0],
    )
    rows = zip(*columns, param_leaves, grad_leaves, settings, weight_decays, strict=True)
    played = [_play(strategy, Gambler(state.count, *row)) for row in rows]
    updates, *arrays = (structure.unflatten(row[i] for row in played) for i in range(len(state)))
    return updates, BettingState(_next(state.count), *arrays)


# Compiled so that leaves of one shape are traced once.
@functools.partial(jax.jit, static_argnums=0)
def _play(strategy: Strategy, gambler: Gambler) -> tuple[Array, ...]:
    """One leaf's update, and then its part of each field of the state."""
    for name, rule in _RULES.items():
        gambler = gambler._replace(**{name: rule(strategy, gambler)})
        # The weights and gradients pass the fence too, since the next rule might read only those.
        gambler = gambler._replace(**_fence({name: getattr(gambler, name) for name in _FENCED}))
    bet = strategy.fraction(gambler._replace(count=_next(gambler.count))) * gambler.wealth
    update = (gambler.anchor - gambler.widen(gambler.param) + bet).astype(gambler.param.dtype)
    return update, *(getattr(gambler, name) for name in BettingState._fields[1:])


def _fence(arrays: PyTree) -> PyTree:
    """Orders the writes, so that each is made in place.

    XLA's CPU compiler copies any buffer that one fusion reads and another overwrites. Other
    devices are left free to fuse the whole step.
    """
    return lax.platform_dependent(arrays, cpu=lax.optimization_barrier, default=lambda x: x)


def _next(count: Array) -> Array:
    return jnp.asarray(optax.safe_increment(count))


def _toss(strategy: Strategy, gambler: Gambler) -> tuple[Array, Array]:
    """This step's coin, and the factor that takes the sums to the new scale."""
    scale = strategy.next_scale(gambler)
    scale = jnp.where(scale == 0, 1, scale)
    return jnp.clip(-gambler.grad / scale, -1, 1), gambler.scale / scale


def _next_wealth(strategy: Strategy, gambler: Gambler) -> Array:
    coin, rescale = _toss(strategy, gambler)
    bet = strategy.fraction(gambler) * gambler.wealth
    # The stake is where the weight really is: a projection may have refused the bet.
    weight = gambler.widen(gambler.param)
    stake = weight - gambler.anchor
    if gambler.param.dtype != weight.dtype:
        # But rounding to 16 bits is no refusal, or a large weight could never start to move.
        rounding = float(jnp.finfo(gambler.param.dtype).eps) * jnp.abs(weight)
        stake = jnp.where(jnp.abs(stake - bet) <= rounding, bet, stake)
    return strategy.settle(gambler, coin * stake, jnp.abs(coin * bet), rescale)


def _next_coin_sum(strategy: Strategy, gambler: Gambler) -> Array:
    coin, rescale = _toss(strategy, gambler)
    return gambler.coin_sum * rescale + coin


def _next_abs_coin_sum(strategy: Strategy, gambler: Gambler) -> Array:
    coin, rescale = _toss(strategy, gambler)
    return gambler.abs_coin_sum * rescale + jnp.abs(coin)


# In this order, each rule reads only fields that still hold the last step's values.
_RULES: dict[str, Callable[[Strategy, Gambler], Array]] = {
    "wealth": _next_wealth,
    "coin_sum": _next_coin_sum,
    "abs_coin_sum": _next_abs_coin_sum,
    "scale": lambda strategy, gambler: strategy.next_scale(gambler),
}
_FENCED = (*_RULES, "param", "raw_grad")
