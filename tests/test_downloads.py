"""Downloads, from a server of our own on the loopback address."""

import gzip
import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pooch
import pytest
from test_data import CIFAR_FILES, IDX_FILES, TEST_LABELS, assert_is_the_sample

from lottery.recipes import load_dataset, load_ptb
from lottery.recipes._downloads import DOWNLOADS, Download

MNIST_LABELS = f"/mnist/{TEST_LABELS}.gz"


def cifar_archive():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in CIFAR_FILES.items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        content = self.server.files.get(self.path)
        self.send_response(404 if content is None else 200)
        self.send_header("Content-Length", str(len(content or b"") + self.server.bytes_withheld))
        self.end_headers()
        self.wfile.write(content or b"")

    def log_message(self, *args):
        """Keeps requests out of the test output."""


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves small stand-ins under the real file names, with every download pointed at it."""
    contents = {f"{name}.gz": gzip.compress(content) for name, content in IDX_FILES.items()}
    contents["cifar-10-binary.tar.gz"] = cifar_archive()
    contents |= {f"ptb.{split}.txt": b" b a \n" for split in ["train", "valid", "test"]}
    monkeypatch.setattr(pooch, "os_cache", lambda project: tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.bytes_withheld = {}, [], 0
        for name, (_, files) in list(DOWNLOADS.items()):
            server.files |= {f"/{name}/{file}": contents[file] for file in files}
            md5s = {file: hashlib.md5(contents[file]).hexdigest() for file in files}
            url = f"http://127.0.0.1:{server.server_port}/{name}/"
            monkeypatch.setitem(DOWNLOADS, name, Download(url, md5s))
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_each_file_is_downloaded_once(server):
    for _ in range(2):
        assert_is_the_sample(load_dataset("mnist"))
        assert_is_the_sample(load_dataset("fashion-mnist"))
        assert load_dataset("cifar10").test.labels.tolist() == [9]
        assert load_ptb().train.tolist() == [2, 1, 0]
    assert sorted(server.requests) == sorted(server.files)


def test_a_damaged_cache_file_is_downloaded_again(server, tmp_path):
    load_dataset("mnist")
    (tmp_path / MNIST_LABELS[1:]).write_bytes(b"damaged")
    assert_is_the_sample(load_dataset("mnist"))
    assert server.requests[4:] == [MNIST_LABELS]


def test_the_cache_keeps_only_files_that_have_a_checksum(server, tmp_path):
    load_dataset("cifar10")
    assert [path.name for path in (tmp_path / "cifar10").iterdir()] == ["cifar-10-binary.tar.gz"]


def test_a_wrong_checksum_is_reported_and_not_cached(server, tmp_path):
    server.files[MNIST_LABELS] = b"<html>Please sign in</html>"
    with pytest.raises(ValueError, match=rf"{MNIST_LABELS} does not have the published MD5"):
        load_dataset("mnist")
    assert len(list((tmp_path / "mnist").iterdir())) == 3


def test_a_missing_file_is_reported_and_a_retry_fetches_only_that(server):
    content = server.files.pop(MNIST_LABELS)
    with pytest.raises(OSError, match=rf"Could not download \S+{MNIST_LABELS}.*404.*its folder"):
        load_dataset("mnist")
    server.files[MNIST_LABELS] = content
    assert_is_the_sample(load_dataset("mnist"))
    assert server.requests[4:] == [MNIST_LABELS]


def test_a_dropped_connection_is_reported_and_not_cached(server, tmp_path):
    server.bytes_withheld = 10
    with pytest.raises(OSError, match=r"Could not download \S+ptb\.train\.txt"):
        load_ptb()
    assert not list((tmp_path / "ptb").iterdir())
