import gzip

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lottery.recipes import load_ptb


def write_corpus(folder, train=b" the cat sat \n a <unk> \n", valid=b" a cat \n", test=b" sat \n"):
    folder.mkdir(parents=True, exist_ok=True)
    for split, content in {"train": train, "valid": valid, "test": test}.items():
        if content is not None:
            (folder / f"ptb.{split}.txt").write_bytes(content)
    return folder


def test_tokens_index_the_sorted_vocabulary(tmp_path):
    write_corpus(tmp_path / "simple-examples" / "data")
    corpus = load_ptb(tmp_path)
    assert corpus.vocabulary == ("<eos>", "<unk>", "a", "cat", "sat", "the")
    assert corpus.train.tolist() == [5, 3, 4, 0, 2, 1, 0]
    assert corpus.validation.tolist() == [2, 3, 0]
    assert corpus.test.tolist() == [4, 0]
    assert corpus.train.dtype == np.int32


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    lines=st.lists(st.lists(st.text("abé$'", min_size=1), min_size=1), min_size=1, max_size=4),
    newline=st.sampled_from(["\n", "\r\n", "\r", " \n\n "]),
    space=st.sampled_from([" ", "  ", "\t"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    final_newlines=st.integers(0, 2),
)
def test_the_words_survive_any_editor(
    tmp_path_factory, lines, newline, space, encoding, final_newlines
):
    text = newline.join(space.join(words) for words in lines) + newline * final_newlines
    corpus = load_ptb(
        write_corpus(tmp_path_factory.getbasetemp() / "ptb", *[text.encode(encoding)] * 3)
    )
    expected = [word for words in lines for word in [*words, "<eos>"]]
    assert [corpus.vocabulary[token] for token in corpus.test] == expected
    assert corpus.vocabulary == tuple(sorted(set(expected)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no file"),
        (b" \n", "no words"),
        (b"a cat\na dog\n", "line 2, has the word 'dog'"),
        (gzip.compress(b"a cat\n"), "not UTF-8"),
        ("a cat\n".encode("utf-16"), "not UTF-8"),
        (b"a cat\n\0\0\0", "NUL"),
    ],
    ids=["missing", "empty", "another corpus", "gzip", "utf-16", "zeroed"],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    with pytest.raises((ValueError, OSError), match=r"ptb\.valid\.txt") as caught:
        load_ptb(write_corpus(tmp_path, valid=content))
    assert cause in str(caught.value)


def test_an_unknown_name_gets_the_choices():
    with pytest.raises(FileNotFoundError, match=r"wikitext is not a folder.*the name ptb"):
        load_ptb("wikitext")
