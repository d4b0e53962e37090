"""The benchmark's networks. Each maps `(inputs, training)` to its outputs."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array


class MLP(nn.Module):
    sizes: Sequence[int]
    activation: Any = nn.relu

    @nn.compact
    def __call__(self, x: Array, training: bool) -> Array:
        x = x.reshape(len(x), -1)
        for size in self.sizes[:-1]:
            x = self.activation(nn.Dense(size)(x))
        return nn.Dense(self.sizes[-1])(x)


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: Array, training: bool) -> Array:
        for filters in (16, 32):
            x = nn.relu(nn.Conv(filters, (3, 3), strides=2)(x))
        x = nn.relu(nn.Dense(48)(x.reshape(len(x), -1)))
        return nn.Dense(10)(nn.Dropout(0.2, deterministic=not training)(x))


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x: Array, training: bool) -> Array:
        def normed_conv(x: Array, filters: int, stride: int = 1) -> Array:
            x = nn.Conv(filters, (3, 3), stride, use_bias=False)(x)
            return nn.BatchNorm(not training, momentum=0.9)(x)

        for filters in (16, 32):
            x = nn.relu(normed_conv(x, filters, stride=2))
            x = nn.relu(x + normed_conv(nn.relu(normed_conv(x, filters)), filters))
        return nn.Dense(10)(x.mean((1, 2)))


class Transformer(nn.Module):
    """Predicts each next token, or with no vocabulary classifies a sequence of patches."""

    vocabulary: int | None = None
    width: int = 48

    @nn.compact
    def __call__(self, x: Array, training: bool) -> Array:
        causal = nn.make_causal_mask(x) if self.vocabulary else None
        x = nn.Embed(self.vocabulary, self.width)(x) if self.vocabulary else nn.Dense(self.width)(x)
        x = x + self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        for _ in range(2):
            x = x + nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=causal)
            x = x + nn.Dense(self.width)(nn.relu(nn.Dense(3 * self.width)(nn.LayerNorm()(x))))
        x = nn.LayerNorm()(x)
        return nn.Dense(self.vocabulary)(x) if self.vocabulary else nn.Dense(10)(x.mean(1))


class LSTM(nn.Module):
    vocabulary: int

    @nn.compact
    def __call__(self, x: Array, training: bool) -> Array:
        x = nn.RNN(nn.OptimizedLSTMCell(64))(nn.Embed(self.vocabulary, 24)(x))
        return nn.Dense(self.vocabulary)(x)


class WordPairs(nn.Module):
    """Scores whether the second word follows the first."""

    vocabulary: int

    @nn.compact
    def __call__(self, x: Array, training: bool) -> Array:
        first, second = (nn.Embed(self.vocabulary, 8)(x[:, i]) for i in range(2))
        return jnp.sum(first * second, -1) + nn.Embed(self.vocabulary, 1)(x[:, 1])[:, 0]
