import hashlib
import logging
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from ckptflow.errors import InputError, ResourceError
from ckptflow.records.documents import to_json
from ckptflow.sources import inventory, parse_address
from ckptflow.stages.download import download


class Handler(BaseHTTPRequestHandler):
    """Sends the server's queued raw replies first, then its content."""

    def do_GET(self):
        server = self.server
        server.seen.append((self.path, self.headers["Authorization"]))
        self.wfile.write(server.replies.pop(0) if server.replies else reply(200, server.content))


def reply(status, body=b"", header=None):
    header = header or f"Content-Length: {len(body)}"
    return f"HTTP/1.1 {status} Reason\r\nConnection: close\r\n{header}\r\n\r\n".encode() + body


@pytest.fixture
def server(hub, llmc_file):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.replies, server.seen = llmc_file(16), [], []
        server.url = f"http://127.0.0.1:{server.server_port}/files/my%20model.bin"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def fetch(url, sha256=None, **options):
    (path,) = download(parse_address(url, sha256=sha256), **options).checkpoint.weights.values()
    return Path(path)


def sha256_of(content):
    return hashlib.sha256(content).hexdigest()


def test_a_workflow_fetches_once_and_the_command_line_afresh(server, tmp_path, llmc_file):
    in_workflow = fetch(server.url, memo=tmp_path / "memo")
    server.content = llmc_file(32)
    assert fetch(server.url).read_bytes() == llmc_file(32)
    assert fetch(server.url, memo=tmp_path / "memo") == in_workflow
    assert (in_workflow.name, in_workflow.read_bytes(), len(server.seen)) == ("my model.bin", llmc_file(16), 2)

    in_workflow.unlink()
    with pytest.raises(InputError, match="as in earlier runs"):
        fetch(server.url, memo=tmp_path / "memo")


@pytest.mark.parametrize("page", [b"<!DOCTYPE html><p>Sign in", b"<!-- sso --><body>\xc3\xa9", b'{"error": "log in"}'])
def test_a_login_page_is_not_pinned(server, tmp_path, page):
    server.replies = [reply(200, page)]
    with pytest.raises(InputError):
        fetch(server.url, memo=tmp_path / "memo", identify=False)
    assert fetch(server.url, memo=tmp_path / "memo").read_bytes() == server.content


def test_a_digest_makes_the_cache_good_until_it_is_damaged(server):
    path = fetch(server.url, sha256_of(server.content))
    assert (fetch(server.url, sha256_of(server.content)), len(server.seen)) == (path, 1)
    path.write_bytes(b"damaged")
    assert fetch(server.url, sha256_of(server.content)).read_bytes() == server.content


def test_a_wrong_digest_is_refused(server):
    with pytest.raises(InputError, match=f"its sha256 is {sha256_of(server.content)}, not 0+ as given"):
        fetch(server.url, "0" * 64)


def test_passing_failures_are_retried(server, waits):
    cut = reply(200, server.content + bytes(100))[:-1]
    server.replies = [reply(503), b"", reply(429, header="Retry-After: 30"), cut]
    assert fetch(server.url).read_bytes() == server.content
    assert waits == [1, 2, 30, 8]


@pytest.mark.parametrize(
    ("broken", "kind", "message"),
    [
        (reply(200, b"whole")[:-1], ResourceError, "the download failed"),
        (reply(200, b"4\r\nhalf\r\n", "Transfer-Encoding: chunked"), ResourceError, "the download failed"),
        (reply(200, b"half", "Server: old"), InputError, "gives no length"),
        (reply(206, b"half"), ResourceError, "answered 206"),
        (reply(404), InputError, "answered 404"),
    ],
)
def test_a_broken_download_leaves_nothing(server, tmp_path, broken, kind, message):
    server.replies = [broken] * 9
    with pytest.raises(kind, match=message):
        fetch(server.url, memo=tmp_path / "memo")
    assert [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"] == []


def test_a_digest_stands_in_for_a_missing_length(server):
    server.replies = [reply(302, header="Location: /moved"), reply(200, server.content, "Server: old")]
    assert fetch(server.url, sha256_of(server.content)).read_bytes() == server.content


def test_secrets_reach_the_server_and_nothing_else(server, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    address = parse_address(server.url.replace("//", "//me:hush@") + "?signature=hush")
    server.replies = [reply(403)]
    with pytest.raises(ResourceError, match="answered 403") as raised:
        download(address)
    source = download(address, memo=tmp_path / "memo")
    assert server.seen[-1] == ("/files/my%20model.bin?signature=hush", f"Basic {b64encode(b'me:hush').decode()}")
    assert source.origin.address == server.url
    assert "hush" not in f"{raised.value} {to_json(source)} {caplog.text} {inventory(address, None)}"


def test_a_query_counts_unless_a_digest_names_the_content(tmp_path):
    def stamp(query, sha256=None):
        return inventory(parse_address(f"https://example.org/get?{query}", sha256=sha256), None)

    assert stamp("id=1") != stamp("id=2")
    assert stamp("signature=1", "0" * 64) == stamp("signature=2", "0" * 64) != stamp("signature=2", "1" * 64)
