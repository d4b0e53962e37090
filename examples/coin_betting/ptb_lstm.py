"""COCOB against tuned baselines on the Penn Treebank, with two LSTM layers of `width` units."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from _experiment import Experiment, Setting, main
from _layers import drop_half
from _training import Task
from flax import nnx

from lottery.recipes import Examples, load_ptb

BATCH_SIZE, UNROLLED_STEPS, LAYERS = 20, 35, 2
State = tuple[jax.Array, jax.Array]  # One layer's cell and output.


@dataclasses.dataclass(frozen=True)
class TextSetting(Setting):
    vocabulary_size: int | None = None
    """Give only the commonest words a token each, and let the others share the last one."""


def uniform(key: jax.Array, shape: tuple[int, ...], dtype=jnp.float32) -> jax.Array:
    return jax.random.uniform(key, shape, dtype, -0.05, 0.05)


class LSTMLayer(nnx.Module):
    """Unlike `nnx.RNN`, it multiplies all the steps' inputs at once, outside the loop."""

    def __init__(self, width: int, rngs: nnx.Rngs):
        self.input = nnx.Linear(width, 4 * width, kernel_init=uniform, bias_init=uniform, rngs=rngs)
        self.recurrent = nnx.Param(uniform(rngs.params(), (width, 4 * width)))

    def __call__(self, state: State, steps: jax.Array) -> tuple[State, jax.Array]:
        recurrent = self.recurrent[...]

        def step(state: State, from_input: jax.Array) -> tuple[State, jax.Array]:
            cell, output = state
            write, keep, new, read = jnp.split(from_input + output @ recurrent, 4, axis=-1)
            cell = nnx.sigmoid(keep) * cell + nnx.sigmoid(write) * jnp.tanh(new)
            output = nnx.sigmoid(read) * jnp.tanh(cell)
            return (cell, output), output

        return jax.lax.scan(step, state, self.input(steps))


class LanguageModel(nnx.Module):
    def __init__(self, words: int, width: int, rngs: nnx.Rngs):
        self.embed = nnx.Embed(words, width, embedding_init=uniform, rngs=rngs)
        self.layers = nnx.List(LSTMLayer(width, rngs) for _ in range(LAYERS))
        self.output = nnx.Linear(width, words, kernel_init=uniform, bias_init=uniform, rngs=rngs)

    def __call__(self, tokens: jax.Array, memory: list[State], key: jax.Array | None):
        keys = [None] * (LAYERS + 1) if key is None else list(jax.random.split(key, LAYERS + 1))
        x, next_memory = self.embed(tokens.T), []
        for layer, state in zip(self.layers, memory, strict=True):
            state, x = layer(state, drop_half(x, keys.pop()))
            next_memory.append(state)
        return self.output(drop_half(x.swapaxes(0, 1), keys.pop())), next_memory


def to_sequences(tokens: np.ndarray, name: str) -> Examples:
    """Rows of words and of the words after them. A batch's rows continue the previous batch's."""
    per_batch = BATCH_SIZE * UNROLLED_STEPS
    used = (len(tokens) - 1) // per_batch * per_batch
    if not used:
        raise ValueError(
            f"The {name} has {len(tokens)} tokens, and one batch takes {per_batch + 1}. "
            "Use more text."
        )

    def rows(stream: np.ndarray) -> np.ndarray:
        by_reader = stream[:used].reshape(BATCH_SIZE, -1, UNROLLED_STEPS)
        return by_reader.swapaxes(0, 1).reshape(-1, UNROLLED_STEPS)

    return Examples(rows(tokens), rows(tokens[1:]))


def make_task(setting: TextSetting) -> Task:
    corpus = load_ptb(setting.data)
    words = min(len(corpus.vocabulary), setting.vocabulary_size or len(corpus.vocabulary))
    rank = np.argsort(np.argsort(-np.bincount(corpus.train), stable=True))
    kept = np.minimum(rank, words - 1).astype(np.int32)
    zeros = jnp.zeros((BATCH_SIZE, setting.width))
    return Task(
        LanguageModel(words, setting.width, nnx.Rngs(setting.seed)),
        to_sequences(kept[corpus.train[: setting.train_size]], f"training text of {setting.data}"),
        to_sequences(kept[corpus.test], f"test text of {setting.data}"),
        BATCH_SIZE,
        memory=[(zeros, zeros)] * LAYERS,
        max_gradient_norm=5.0,
    )


EXPERIMENT = Experiment(
    name="ptb-lstm",
    make_task=make_task,
    paper=TextSetting(data="ptb", width=650, epochs=40),
    reduced=TextSetting(
        data="ptb", width=64, epochs=5, train_size=350_000, grid="coarse", vocabulary_size=2000
    ),
    test_measure="perplexity",
)

if __name__ == "__main__":
    main(EXPERIMENT, __doc__)
