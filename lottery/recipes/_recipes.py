"""The lottery paper's settings for each network, as arguments of `find_tickets`."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
lazy from flax import nnx

import cocob_optax
from cocob_optax._trees import PyTree
from lottery._loss import call_with_named
from lottery._pruning import Scope
from lottery._settings import check_choice
from lottery._structures import Units
from lottery._ticket_file import load_ticket, load_ticket_state
from lottery.recipes._data import Dataset, Examples
from lottery.recipes._inputs import Scaling, crop_and_flip, spans_zero_to_one, three_splits
lazy from lottery.recipes._models import Classifier, ResNet20

_MAX_WIDTH = 16


@dataclass(frozen=True)
class Recipe:
    """A classifier and how to train and prune it.

    Args:
        model: `(shape, classes, width, rngs) -> ` an NNX module, for one example's shape. It is
            called as `module(inputs, training=...)`, with `key=` too if it names it.
        steps: The length of one training.
        data: The default for `--data`.
        batch_size: As in `find_tickets`, like the next three.
        learning_rates: Defaults for "adam" and "sgd".
        standardize: If False, inputs that span 0 to 1 are taken as they are.
        augment: Train on random crops and flips.
        units: Which layers feed which, for `--units` and `shrink`.
    """

    model: Callable[..., Any]
    steps: int
    data: str = "cifar10"
    batch_size: int = 60
    fraction: float | Mapping[str, float] = 0.2
    scope: Scope = "layer"
    exclude: tuple[str, ...] = ()
    learning_rates: Mapping[str, float] = field(default_factory=dict)
    standardize: bool = True
    augment: bool = False
    units: Units | None = None

    def __post_init__(self) -> None:
        if not _accepts(self.model, "shape", "classes", "width", "rngs"):
            raise ValueError("A recipe's model must take (shape, classes, width, rngs).")

    def learning_rate(self, optimizer: str, chosen: float | None = None) -> float | None:
        """The chosen rate, or else the recipe's. None for a coin-betting optimizer."""
        rates = {"cocob_plus": None, "cocob": None, "adam": 1e-3, "sgd": 0.01}
        for name in (optimizer, *self.learning_rates):
            check_choice("optimizer", name, rates)
        if chosen is None:
            return rates[optimizer] and self.learning_rates.get(optimizer, rates[optimizer])
        if rates[optimizer] is None:
            raise ValueError(
                f"{optimizer} has no learning rate. Leave it out, or choose adam or sgd."
            )
        if not chosen > 0:
            raise ValueError(f"The learning rate must be positive, but is {chosen}.")
        return chosen

    def optimizer(
        self, name: str, steps: int, learning_rate: float | None = None
    ) -> optax.GradientTransformation:
        """SGD is as the paper trains ResNets, with its schedule fitted to `steps`."""
        rate = self.learning_rate(name, learning_rate)
        if rate is None:
            return cocob_optax.cocob() if name == "cocob" else cocob_optax.cocob_plus()
        if name == "adam":
            return optax.adam(rate)
        schedule = optax.piecewise_constant_schedule(
            rate, {steps * 2 // 3: 0.1, steps * 5 // 6: 0.1}
        )
        return optax.chain(optax.add_decayed_weights(1e-4), optax.sgd(schedule, momentum=0.9))

    def arguments(self, dataset: Dataset, *, width: float = 1.0) -> dict[str, Any]:
        """Keyword arguments for `lottery.find_tickets`, with the layers scaled by `width`."""
        if not 0 < width <= _MAX_WIDTH:
            raise ValueError(f"width must be above 0 and at most {_MAX_WIDTH}, but is {width}.")
        train, validation, test = splits = three_splits(dataset)
        scaling = None
        if self.standardize or not spans_zero_to_one(train.inputs):
            scaling = Scaling.of(train.inputs)
            train, validation, test = (x._replace(inputs=scaling.apply(x.inputs)) for x in splits)
        classes = 1 + max(int(split.labels.max()) for split in (train, validation, test))
        build = functools.partial(self.model, train.inputs.shape[1:], classes, width)
        return _as_functions(build, scaling, self.augment) | {
            "train_data": train,
            "validation_data": validation,
            "test_data": test,
            "steps": self.steps,
            "batch_size": self.batch_size,
            "fraction": self.fraction,
            "scope": self.scope,
            "exclude": self.exclude,
        }

    def load_classifier(
        self, ticket: str | os.PathLike, shape: tuple[int, ...], classes: int, *, width: float = 1.0
    ) -> Callable[[Any], Array]:
        """From a run's ticket file, `inputs -> logits`. It standardizes them as the run did."""
        saved = load_ticket_state(ticket) or {}
        fields = [saved[name] for name in Scaling._fields if name in saved]
        scaling = Scaling(*fields) if fields else None
        build = functools.partial(self.model, shape, classes, width)
        functions = _as_functions(build, scaling, augment=False)
        params, state = jax.eval_shape(functions["init"], jax.random.key(0))
        params, state = load_ticket(ticket, params)[0], load_ticket_state(ticket, state)
        forward = jax.jit(functions["forward"])

        def classify(inputs: Any) -> Array:
            inputs = scaling.apply(inputs) if scaling else inputs
            return forward(params, Examples(inputs, np.zeros(0)), state)

        return classify


def get_recipe(name: str) -> Recipe:
    """One of "lenet", "conv2", "conv4", "conv6" or "resnet20"."""
    dense = ["dense/0", "dense/1", "output"]
    block = ["blocks/{}/first/conv", "blocks/{}/first/norm", "blocks/{}/second/conv"]

    def conv(pairs: int, steps: int, rate: float, conv_fraction: float) -> Recipe:
        return Recipe(
            functools.partial(Classifier, filters=(64, 128, 256)[:pairs], units=(256, 256)),
            steps,
            fraction={"conv": conv_fraction, "dense": 0.2, "output": 0.1},
            learning_rates={"adam": rate},
            units=Units([*(f"conv/{i}" for i in range(2 * pairs)), *dense]),
        )

    recipes = {
        "lenet": Recipe(
            functools.partial(Classifier, filters=(), units=(300, 100)),
            50_000,
            data="digits",
            fraction={"dense": 0.2, "output": 0.1},
            learning_rates={"adam": 1.2e-3},
            standardize=False,
            units=Units(dense),
        ),
        "conv2": conv(1, 20_000, 2e-4, 0.1),
        "conv4": conv(2, 25_000, 3e-4, 0.1),
        "conv6": conv(3, 30_000, 3e-4, 0.15),
        "resnet20": Recipe(
            ResNet20,
            30_000,
            batch_size=128,
            scope="global",
            exclude=("output", "blocks/3/shortcut", "blocks/6/shortcut"),
            learning_rates={"sgd": 0.1},
            augment=True,
            units=Units(*([name.format(i) for name in block] for i in range(9))),
        ),
    }
    check_choice("The recipe", name, recipes)
    return recipes[name]


def _accepts(function: Callable, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind_partial(*args, **kwargs)
    except TypeError:
        return False
    return True


def _as_functions(
    make: Callable[..., Any], scaling: Scaling | None, augment: bool
) -> dict[str, Callable]:
    """An NNX module as the pure `init`, `loss` and `forward` that the search takes."""

    def build(rngs: nnx.Rngs) -> nnx.Module:
        model = make(rngs)
        if not _accepts(model, "inputs", training=False):
            raise ValueError(f"{type(model).__name__} must be callable as (inputs, training=...).")
        # Kept as state, so that a ticket file holds all that new inputs need.
        for name, values in (scaling._asdict() if scaling else {}).items():
            setattr(model, name, nnx.Variable(jnp.asarray(values)))
        return model

    graph, _, _ = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))), nnx.Param, ...)

    def arrays_of(model: nnx.Module) -> tuple[PyTree, PyTree]:
        _, params, state = nnx.split(model, nnx.Param, ...)
        return params, state

    def forward(params: PyTree, batch: Examples, state: PyTree) -> Array:
        model: Any = nnx.merge(graph, params, state)
        return call_with_named(
            functools.partial(model, training=False), batch.inputs, key=jax.random.key(0)
        )

    def loss(params: PyTree, batch: Examples, state: PyTree, key: Array, training: bool) -> tuple:
        model: Any = nnx.merge(graph, params, state, copy=True)
        augment_key, key = jax.random.split(key)
        inputs = crop_and_flip(augment_key, batch.inputs) if augment and training else batch.inputs
        logits = call_with_named(functools.partial(model, training=training), inputs, key=key)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
        return losses.mean(), {"accuracy": logits.argmax(-1) == batch.labels}, arrays_of(model)[1]

    init = jax.jit(lambda key: arrays_of(build(nnx.Rngs(key))))
    return {"init": init, "loss": loss, "forward": forward}
