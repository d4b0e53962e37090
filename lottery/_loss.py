"""One calling convention for the forms that a user's loss function may take."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from cocob_optax._trees import PyTree


def _named_after(function: Callable, positional: int) -> list[str]:
    # NNX users call their parameters `state`, so the positional names mean nothing.
    return list(inspect.signature(function).parameters)[positional:]


def call_with_named(function: Callable, *args: Any, **offered: Any) -> Any:
    """Calls `function` with those of the keyword arguments that it names."""
    named = _named_after(function, len(args))
    return function(*args, **{name: value for name, value in offered.items() if name in named})


@dataclass(frozen=True)
class Loss:
    """Wraps `function(params, batch)`, which may also name `key`, `state` and `training`."""

    function: Callable

    def __post_init__(self) -> None:
        if (self.names("key") or self.names("state")) and not self.names("training"):
            raise ValueError(
                "The loss function takes `key` or `state`, so it needs a `training` argument "
                "too, or dropout and BatchNorm would stay in training mode during evaluation."
            )

    def names(self, argument: str) -> bool:
        return argument in _named_after(self.function, 2)

    def __call__(
        self, params: PyTree, batch: PyTree, state: PyTree, key: Array, training: bool
    ) -> tuple[Array, tuple[dict[str, Array], PyTree]]:
        """The loss, then all metrics (the loss among them) and the new state."""
        output = call_with_named(
            self.function, params, batch, key=key, state=state, training=training
        )
        parts: tuple = output if isinstance(output, tuple) else (output, {})
        if len(parts) != 2 + self.names("state") or not isinstance(parts[1], Mapping):
            wanted = "(loss, metrics, state)" if self.names("state") else "loss or (loss, metrics)"
            raise ValueError(
                f"The loss function must return {wanted}, where metrics is a dict such as "
                "{'accuracy': ...}."
            )
        if jnp.shape(parts[0]) != ():
            raise ValueError(
                f"The loss has shape {jnp.shape(parts[0])}. Return its mean over the batch."
            )
        metrics = {
            name: jnp.mean(x, dtype=float) for name, x in {**parts[1], "loss": parts[0]}.items()
        }
        return parts[0], (metrics, parts[-1] if self.names("state") else state)
