"""Turns a classification data set and a network into a task."""

from collections.abc import Callable

from _experiment import Setting
from _training import Task
from flax import nnx

from lottery.recipes import Examples, load_dataset

# Takes the shape of one input, the number of classes, the width and the random keys.
MakeModel = Callable[[tuple[int, ...], int, int, nnx.Rngs], nnx.Module]


def classification_task(setting: Setting, make_model: MakeModel, batch_size: int) -> Task:
    data = load_dataset(setting.data)
    train = Examples(*(array[: setting.train_size] for array in data.train))
    if len(train.labels) < batch_size:
        raise ValueError(
            f"There are {len(train.labels)} training examples from {setting.data}, and one batch "
            f"takes {batch_size}. Use more data, or a larger --train-size."
        )
    classes = int(max(data.train.labels.max(), data.test.labels.max())) + 1
    model = make_model(train.inputs.shape[1:], classes, setting.width, nnx.Rngs(setting.seed))
    return Task(model, train, data.test, batch_size)
