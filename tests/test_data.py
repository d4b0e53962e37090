"""Classification data: digits, IDX folders, CIFAR-10 batches and .npz files."""

import gzip
import io
import pickle
import struct
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from lottery.recipes import load_dataset
from lottery.recipes._idx import read_idx

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)

IMAGES = np.arange(24, dtype=np.uint8).reshape(4, 2, 3) * 11
LABELS = np.array([2, 0, 1, 2], np.uint8)
TRAIN_IMAGES, TRAIN_LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"
TEST_IMAGES, TEST_LABELS = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


def idx_bytes(array, code=0x08):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


IDX_FILES = {
    TRAIN_IMAGES: idx_bytes(IMAGES),
    TRAIN_LABELS: idx_bytes(LABELS),
    TEST_IMAGES: idx_bytes(IMAGES[:2]),
    TEST_LABELS: idx_bytes(LABELS[:2]),
}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def assert_is_the_sample(data):
    for examples, count in [(data.train, 4), (data.test, 2)]:
        assert examples.inputs.dtype == np.float32
        assert examples.labels.dtype == np.int32
        assert examples.inputs.shape == (count, 2, 3, 1)
        np.testing.assert_allclose(examples.inputs[..., 0], IMAGES[:count] / 255, rtol=1e-6)
        assert examples.labels.tolist() == [2, 0, 1, 2][:count]


def assert_refused(source, *phrases):
    with pytest.raises((ValueError, OSError)) as caught:
        load_dataset(source)
    message = str(caught.value)
    assert "\n" not in message
    for phrase in phrases:
        assert phrase in message


def test_digits_is_a_fixed_partition_of_scikit_learns_data():
    from sklearn.datasets import load_digits

    data, original = load_dataset("digits"), load_digits()
    assert data.train.inputs.shape == (1438, 8, 8, 1)
    assert (data.train.inputs.dtype, data.train.labels.dtype) == (np.float32, np.int32)
    assert data.validation is None
    rows = [(*x.ravel() * 16, y) for split in data[:2] for x, y in zip(*split, strict=True)]
    assert sorted(rows) == sorted(map(tuple, np.column_stack([original.data, original.target])))
    np.testing.assert_array_equal(load_dataset("digits").test.inputs, data.test.inputs)


def test_a_path_is_never_taken_for_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path / "digits", IDX_FILES)
    assert_is_the_sample(load_dataset("./digits"))


def test_sources_that_are_no_data_set(tmp_path):
    assert_refused("minst", "minst", "digits, mnist, fashion-mnist, cifar10")
    assert_refused(tmp_path, str(tmp_path), "no data set")
    assert_refused(write_files(tmp_path, IDX_FILES) / TRAIN_IMAGES, TRAIN_IMAGES, "folder")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "layout", ["{0}", "{1}", "{0}.gz", "{1}.gz", "MNIST/raw/{0}", "{0}/{0}", "archive/{0}/{1}"]
)
def test_idx_files_as_people_have_them(tmp_path, layout, pack):
    files = {
        layout.format(name, name.replace("-idx", ".idx")): pack(content)
        for name, content in IDX_FILES.items()
    }
    assert_is_the_sample(load_dataset(write_files(tmp_path / "my data [1]", files)))


def test_two_data_sets_under_one_root_are_not_guessed_between(tmp_path):
    for name in ["MNIST", "FashionMNIST"]:
        write_files(tmp_path / name / "raw", IDX_FILES)
    assert_refused(tmp_path, "more than one", "FashionMNIST")


def test_a_missing_idx_file_is_named(tmp_path):
    (write_files(tmp_path, IDX_FILES) / TEST_LABELS).unlink()
    assert_refused(tmp_path, f"no file {TEST_LABELS}")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (TRAIN_IMAGES, b"", "truncated"),
        (TRAIN_IMAGES, idx_bytes(IMAGES)[:-1], "should be 24 bytes and is 23"),
        (TRAIN_IMAGES, idx_bytes(IMAGES) + b"\0", "more data"),
        (TRAIN_IMAGES, gzip.compress(idx_bytes(IMAGES))[:-8] + bytes(8), "CRC"),
        (TRAIN_IMAGES, b"<!DOCTYPE html>", "not an IDX file"),
        (TRAIN_IMAGES, struct.pack(">4I", 0x803, 2**32 - 1, 2**32 - 1, 28), "2,147,483,648"),
        (TRAIN_IMAGES, struct.pack(">4I", 0x803, 0, 2**32 - 1, 2**32 - 1), "2,147,483,648"),
        (TRAIN_IMAGES, idx_bytes(IMAGES[:0]), "not empty"),
        (TRAIN_IMAGES, idx_bytes(LABELS), "swapped"),
        (TRAIN_LABELS, idx_bytes(IMAGES), "swapped"),
        (TRAIN_LABELS, idx_bytes(LABELS[:3]), "3 labels"),
        (TEST_IMAGES, idx_bytes(IMAGES[:2, :1]), "shape (1, 3)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_idx_file_is_named_with_its_cause(tmp_path, name, content, cause):
    assert_refused(write_files(tmp_path, IDX_FILES | {name: content}), name, cause)


@quick
@given(st.sampled_from([(8, "u1"), (9, "i1"), (11, ">i2"), (12, ">i4"), (13, ">f4")]), st.data())
def test_idx_round_trip_and_every_truncation(tmp_path_factory, idx_type, data):
    code, dtype = idx_type
    array = data.draw(hnp.arrays(np.dtype(dtype), hnp.array_shapes(max_dims=4, max_side=3)))
    content = data.draw(st.sampled_from([bytes, gzip.compress]))(idx_bytes(array, code))
    path = tmp_path_factory.getbasetemp() / "one.idx"
    path.write_bytes(content)
    np.testing.assert_array_equal(read_idx(path), array, strict=True)
    path.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(ValueError, match=r"one\.idx is truncated"):
        read_idx(path)


def cifar_record(label):
    """Black, but for row 1, column 2, where red, green and blue are 51, 102 and 255."""
    record = bytearray(3073)
    record[0], record[35], record[1024 + 35], record[2048 + 35] = label, 51, 102, 255
    return bytes(record)


CIFAR_FILES = {f"data_batch_{n}.bin": cifar_record(n) + cifar_record(0) for n in range(1, 6)}
CIFAR_FILES["test_batch.bin"] = cifar_record(9)


@pytest.mark.parametrize("given_folder", [".", "cifar-10-batches-bin"])
def test_cifar_planes_become_channels(tmp_path, given_folder):
    write_files(tmp_path / "cifar-10-batches-bin", CIFAR_FILES)
    data = load_dataset(tmp_path / given_folder)
    assert data.train.labels.tolist() == [1, 0, 2, 0, 3, 0, 4, 0, 5, 0]
    assert data.test.labels.tolist() == [9]
    expected = np.zeros((10, 32, 32, 3), np.float32)
    expected[:, 1, 2] = 0.2, 0.4, 1.0
    np.testing.assert_allclose(data.train.inputs, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "0 bytes"),
        (cifar_record(1) * 2 + b"\0", "6,147 bytes"),
        (cifar_record(1), "truncated: it has 1 images"),
        (cifar_record(10) * 2, "label 10"),
    ],
    ids=["empty", "part of a record", "cut between records", "label"],
)
def test_a_bad_cifar_batch_is_named_with_its_cause(tmp_path, content, cause):
    write_files(tmp_path, CIFAR_FILES | {"data_batch_3.bin": content})
    assert_refused(tmp_path, "data_batch_3.bin", cause)


def test_pickled_cifar_is_refused_unless_the_binary_version_is_there_too(tmp_path):
    write_files(tmp_path / "cifar-10-batches-py", {"data_batch_1": pickle.dumps({})})
    assert_refused(tmp_path, "Python version", "cifar-10-binary.tar.gz")
    write_files(tmp_path / "cifar-10-batches-bin", CIFAR_FILES)
    assert len(load_dataset(tmp_path).train.labels) == 10


def write_npz(folder, save=np.savez, **changes):
    arrays = {"x_train": IMAGES, "y_train": LABELS, "x_test": IMAGES[:2], "y_test": LABELS[:2]}
    save(folder / "own.npz", **{k: v for k, v in (arrays | changes).items() if v is not None})
    return folder / "own.npz"


@pytest.mark.parametrize(
    "labels",
    [
        LABELS,
        LABELS[:, None],
        LABELS.astype(float),
        np.eye(3)[LABELS],
        np.eye(3, dtype=bool)[LABELS],
        np.asfortranarray(np.eye(3)[LABELS]),
    ],
)
def test_npz_labels_as_people_have_them(tmp_path, labels):
    data = load_dataset(write_npz(tmp_path, y_train=labels))
    assert_is_the_sample(data)
    assert data.validation is None


def test_npz_features_keep_their_shape_and_scale(tmp_path):
    x = np.array([[-3, 500], [7, 0]])
    y = np.array([True, False])
    path = write_npz(tmp_path, x_train=x, y_train=y, x_test=x, x_val=x[1:] / 2, y_val=y[1:])
    data = load_dataset(path)
    np.testing.assert_array_equal(data.train.inputs, x.astype(np.float32), strict=True)
    assert data.train.labels.tolist() == [1, 0]
    assert data.validation.inputs.tolist() == [[3.5, 0.0]]
    assert data.validation.labels.tolist() == [0]


@pytest.mark.parametrize(
    ("key", "array", "cause"),
    [
        ("y_test", None, "it has x_train, y_train, x_test"),
        ("x_val", IMAGES, "no array y_val"),
        ("x_train", np.where(IMAGES == 66, np.nan, 0), "nan at example 1"),
        ("x_train", np.full((4, 2, 3), 1e300), "finite in float32"),
        ("x_train", np.zeros((4, 3, 8, 8)), "channels first"),
        ("x_train", IMAGES.astype(complex), "complex128"),
        ("x_train", np.array([[1], [2, 3]], object), "never pickled"),
        ("x_test", IMAGES[:2].astype(np.float32), "same type"),
        ("x_test", IMAGES[:2].reshape(2, 6), "shape (6,)"),
        ("y_train", np.array([1, 1, -1, 1]), "-1 at example 2"),
        ("y_train", np.array([0, 0.5, 1, 1]), "0.5 at example 1"),
        ("y_train", np.array([0, 1, 1, np.nan]), "nan at example 3"),
        ("y_train", np.array([0, 1, 1, 2**40]), "0 to 99,999"),
        ("y_train", np.array(["a", "b", "a", "b"]), "np.unique"),
        ("y_train", np.array([[1, 0], [1, 1], [0, 1], [0, 1]]), "example 1 is not one-hot"),
        ("y_train", LABELS[:3], "3 labels"),
    ],
)
def test_a_bad_npz_array_is_named_with_its_cause(tmp_path, key, array, cause):
    assert_refused(write_npz(tmp_path, **{key: array}), "own.npz", key, cause)


def test_an_npz_header_with_an_absurd_shape_is_refused_unread(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (10**9, 10**6)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(write_npz(tmp_path, x_train=None), "a") as archive:
        archive.writestr("x_train.npy", header.getvalue())
    assert_refused(tmp_path / "own.npz", "x_train", "2,147,483,648")


@quick
@given(st.sampled_from([np.savez, np.savez_compressed]), st.data())
def test_a_damaged_npz_is_refused_or_unchanged(tmp_path_factory, save, data):
    path = write_npz(tmp_path_factory.getbasetemp(), save)
    content = bytearray(path.read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    path.write_bytes(content[:place])
    assert_refused(path, "own.npz", "truncated or corrupt")
    content[place] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content)
    try:
        assert_is_the_sample(load_dataset(path))
    except ValueError as error:
        assert "own.npz" in str(error)
