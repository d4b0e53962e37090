"""The papers' data sets, models and settings. Needs the `recipes` extra."""

from lottery.recipes._data import Dataset, Examples, load_dataset
from lottery.recipes._ptb import Corpus, load_ptb
from lottery.recipes._recipes import Recipe, get_recipe

__all__ = ["Corpus", "Dataset", "Examples", "Recipe", "get_recipe", "load_dataset", "load_ptb"]
