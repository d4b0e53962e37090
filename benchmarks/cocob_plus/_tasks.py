"""Twelve small tasks that differ in kind, batch size and length."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
from _networks import CNN, LSTM, MLP, ResNet, Transformer, WordPairs
from jax import Array

from lottery.recipes import load_dataset, load_ptb

Split = tuple[np.ndarray, np.ndarray]

# Chosen before the design began, and run only to judge it.
SET_ASIDE = ("cnn", "lstm", "vision_transformer", "image_fit")


class Task(NamedTuple):
    network: nn.Module
    loss: Callable[[Array, Array], Array]
    train: Split
    held_out: Split
    batch_size: int | None  # None is the whole training set
    steps: int
    pretraining: Task | None = None
    weight_scale: float = 1.0  # the weights are stored this much smaller than they act


class Sources(NamedTuple):
    mnist: str | Path = "mnist"
    fashion: str | Path = "fashion-mnist"
    cifar10: str | Path = "cifar10"
    ptb: str | Path = "ptb"


_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def _images(source: str | Path, change: Callable = lambda x: x) -> list[Split]:
    train, test, _ = load_dataset(source)
    return [(change(train.inputs), train.labels), (change(test.inputs[:5000]), test.labels[:5000])]


def _halved(x: np.ndarray) -> np.ndarray:
    return (x[:, ::2, ::2] + x[:, 1::2, ::2] + x[:, ::2, 1::2] + x[:, 1::2, 1::2]) / 4


def _characters(source: str | Path, length: int) -> tuple[int, Split, Split]:
    corpus = load_ptb(source)
    texts = [" ".join(corpus.vocabulary[i] for i in words) for words in corpus[:2]]
    codes = np.frombuffer((texts[0] + texts[1][:50_000]).encode(), np.uint8)
    alphabet, tokens = np.unique(codes, return_inverse=True)

    def windows(part: np.ndarray) -> Split:
        rows = part[: len(part) // (length + 1) * (length + 1)].reshape(-1, length + 1)
        return rows[:, :-1], rows[:, 1:]

    return len(alphabet), *map(windows, np.split(tokens.astype(np.int32), [len(texts[0])]))


def mlp(data: Sources) -> Task:
    return Task(MLP((96, 96, 10)), _cross_entropy, *_images(data.fashion, _halved), 32, 8000)


def autoencoder(data: Sources) -> Task:
    splits = [(x, x.reshape(len(x), -1)) for x, _ in _images(data.fashion)]
    loss = lambda outputs, x: optax.squared_error(nn.sigmoid(outputs), x).sum(-1)  # noqa: E731
    return Task(MLP((64, 16, 64, 784)), loss, *splits, 128, 1500)


def transformer(data: Sources) -> Task:
    size, *splits = _characters(data.ptb, 32)
    return Task(Transformer(size), _cross_entropy, *splits, 8, 1500)


def resnet(data: Sources) -> Task:
    return Task(ResNet(), _cross_entropy, *_images(data.cifar10, _halved), 32, 1000)


def embeddings(data: Sources) -> Task:
    """Real pairs of words against shuffled ones. A step touches 2% of the rows."""
    corpus, rng = load_ptb(data.ptb), np.random.default_rng(0)

    def pairs(words: np.ndarray) -> Split:
        seconds = np.concatenate([words[1:], rng.permutation(words[1:])])
        real = np.repeat(np.float32([1, 0]), len(words) - 1)
        return np.stack([np.tile(words[:-1], 2), seconds], 1), real

    network, loss = WordPairs(len(corpus.vocabulary)), optax.sigmoid_binary_cross_entropy
    return Task(network, loss, *map(pairs, corpus[:2]), 512, 3000)


def badly_scaled(data: Sources) -> Task:
    """Linear regression of a middle row of pixels on the others, in units from 0.01 to 100."""
    units = 10 ** np.random.default_rng(0).uniform(-2, 2, 13 * 14).astype(np.float32)
    splits = [
        (np.delete(x, 7, 1).reshape(len(x), -1) * units, 10 * x[:, 7, :, 0])
        for x, _ in _images(data.fashion, _halved)
    ]
    return Task(MLP((14,)), optax.squared_error, *splits, 64, 4000)


def noiseless(data: Sources) -> Task:
    """Full-batch least squares on scikit-learn's digits, with targets that it can fit exactly."""
    x = load_dataset("digits").train.inputs.reshape(-1, 64)
    x = x[:, x[:1200].any(0)]  # training says nothing of a pixel that it never sees lit
    teacher = np.random.default_rng(0).normal(size=(x.shape[1], 4)).astype(np.float32)
    splits = [(part, part @ teacher) for part in np.split(x, [1200])]
    return Task(MLP((4,)), optax.squared_error, *splits, None, 2000)


def fine_tuning(data: Sources) -> Task:
    """From a trained network whose weights are about 0.001, onto images moved by two pixels."""
    moved = _images(data.fashion, lambda x: _halved(np.roll(x, 2, axis=2)))
    trained = mlp(data)
    return Task(trained.network, _cross_entropy, *moved, 64, 400, trained, weight_scale=0.01)


def cnn(data: Sources) -> Task:
    return Task(CNN(), _cross_entropy, *_images(data.mnist), 64, 1500)


def lstm(data: Sources) -> Task:
    size, *splits = _characters(data.ptb, 24)
    return Task(LSTM(size), _cross_entropy, *splits, 16, 2000)


def vision_transformer(data: Sources) -> Task:
    def patches(x: np.ndarray) -> np.ndarray:
        return (4 * x - 2).reshape(-1, 4, 8, 4, 8, 3).swapaxes(2, 3).reshape(-1, 16, 192)

    return Task(Transformer(), _cross_entropy, *_images(data.cifar10, patches), 32, 800)


def image_fit(data: Sources) -> Task:
    """Full-batch: the colour at each position of one picture, with a fifth of them held out."""
    picture = load_dataset(data.cifar10).train.inputs[0].reshape(-1, 3)
    positions = np.mgrid[-4:4:32j, -4:4:32j].reshape(2, -1).T.astype(np.float32)
    order = np.random.default_rng(0).permutation(len(picture))
    splits = [(positions[i], picture[i]) for i in np.split(order, [820])]
    return Task(MLP((48, 48, 3), jax.numpy.tanh), optax.squared_error, *splits, None, 1000)


_MAKERS: list[Callable[[Sources], Task]] = [
    mlp,
    autoencoder,
    transformer,
    resnet,
    embeddings,
    badly_scaled,
    noiseless,
    fine_tuning,
    cnn,
    lstm,
    vision_transformer,
    image_fit,
]
TASKS: dict[str, Any] = {make.__name__: functools.cache(make) for make in _MAKERS}
