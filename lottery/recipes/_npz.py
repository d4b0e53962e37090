"""A user's own arrays in an .npz file, under the names that Keras gives them."""

import tokenize
import zipfile
from pathlib import Path

from numpy.lib import format as npy

from lottery.recipes._files import NamedArray, RawSplits, check_size, reporting_damage

_KEYS = {
    "train": ("x_train", "y_train"),
    "test": ("x_test", "y_test"),
    "validation": ("x_val", "y_val"),
}
# What zipfile and NumPy raise for a mangled directory entry or array header.
_DAMAGE = (ValueError, OSError, RuntimeError, SyntaxError, TypeError, tokenize.TokenError)


def _read_array(path: Path, archive: zipfile.ZipFile, key: str) -> NamedArray:
    name, member = f"{key} in {path}", f"{key}.npy"
    if member not in archive.namelist():
        present = ", ".join(entry.removesuffix(".npy") for entry in archive.namelist())
        raise ValueError(
            f"{path} has no array {key}; it has {present or 'none'}. Save it with "
            "np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...), "
            "adding both x_val and y_val or neither."
        )
    with reporting_damage(name, *_DAMAGE), archive.open(member) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.kind not in "buif":
        raise ValueError(
            f"{name} has the type {dtype}, and only real numbers are read (never pickled "
            "objects). Save it as a rectangular array of numbers; class names become numbers "
            "with np.unique(names, return_inverse=True)."
        )
    check_size(name, shape)
    with reporting_damage(name, *_DAMAGE), archive.open(member) as file:
        return NamedArray(name, npy.read_array(file, allow_pickle=False))


def read_npz(path: Path) -> RawSplits:
    """The training and test arrays, and the validation arrays if there are any."""
    with path.open("rb") as file:
        with reporting_damage(path, *_DAMAGE):
            archive = zipfile.ZipFile(file)
        has_validation = any(f"{key}.npy" in archive.namelist() for key in _KEYS["validation"])
        return {
            split: (_read_array(path, archive, inputs), _read_array(path, archive, labels))
            for split, (inputs, labels) in _KEYS.items()
            if split != "validation" or has_validation
        }
