import gzip
import hashlib
import io
import socket
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from revformer.data import download
from revformer.data.config import DataConfig
from revformer.data.corpus import open_corpus
from revformer.data.tokenizer import Tokenizer
from revformer.errors import DataError

DATA = b"<page>\r\n" + bytes(range(256)) * 8


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("enwik8", DATA)
    return file.getvalue()


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            body = zipped()
            self.send_response(404 if "absent" in self.path else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:100] if "cut" in self.path else body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetch(tmp_path, url, checksum=f"sha256:{hashlib.sha256(DATA).hexdigest()}"):  # noqa: B008
    config = DataConfig("enwik8", url=url, checksum=checksum, dir=str(tmp_path))
    return open_corpus(config, Tokenizer()).store.tokens[1:].tobytes()


def test_a_corpus_is_downloaded_once_with_a_progress_bar(server, tmp_path, capsys):
    assert fetch(tmp_path, f"{server.url}/enwik8.zip") == fetch(tmp_path, server.url) == DATA
    assert server.requests == 1
    assert "downloading enwik8: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "data"),
    [("enwik8", DATA), ("enwik8.gz", gzip.compress(DATA)), ("enwik8.zip", zipped())],
    ids=["raw", "gz", "zip"],
)
def test_a_file_in_the_data_folder_is_used(name, data, tmp_path):
    (tmp_path / name).write_bytes(data)
    assert fetch(tmp_path, None) == DATA


@pytest.mark.parametrize(
    ("path", "message"),
    [("absent.zip", "Not Found"), ("cut.zip", "closed after"), ("e.zip", "checksum")],
)
def test_a_bad_download_says_where_to_put_the_file_and_leaves_nothing(
    path, message, server, tmp_path
):
    with pytest.raises(DataError, match=f"{message}.*Put the file at {tmp_path}/enwik8"):
        fetch(tmp_path, f"{server.url}/{path}", "md5:00")
    assert [file for file in tmp_path.iterdir() if file.suffix != ".lock"] == []


def test_a_server_that_never_answers_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "_PATIENCE", 0.2)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(DataError, match="no answer"),
    ):
        fetch(tmp_path, f"http://127.0.0.1:{silent.getsockname()[1]}/enwik8.zip")
