"""Coin-betting optimizers for Optax (Orabona and Tommasi, 2017). No learning rate, so no sweep."""

from cocob_optax._averaging import IterateState, eval_params, with_mean_iterate, with_random_iterate
from cocob_optax._betting import BettingState
from cocob_optax._diagnostics import betting_fraction, effective_step_size, wealth
from cocob_optax._optimizers import cocob, cocob_bounded, kt
from cocob_optax._plus import PlusState, cocob_plus

__all__ = [
    "BettingState",
    "IterateState",
    "PlusState",
    "betting_fraction",
    "cocob",
    "cocob_bounded",
    "cocob_plus",
    "effective_step_size",
    "eval_params",
    "kt",
    "wealth",
    "with_mean_iterate",
    "with_random_iterate",
]
