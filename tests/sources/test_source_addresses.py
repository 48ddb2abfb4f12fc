import subprocess
import sys

import msgspec
import pytest

from ckptflow.errors import InputError
from ckptflow.sources import Address, parse_address

COMMIT = "ab" * 20
SHA256 = "cd" * 32


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("hf://org/repo", {}),
        ("hf://org/repo/", {}),
        ("hf://org/repo@v1/sub/w.bin", {"revision": "v1", "path": "sub/w.bin"}),
        ("hf://org/repo@refs/pr/3/sub", {"revision": "refs/pr/3", "path": "sub"}),
        ("hf://org/repo@my%2Fbranch", {"revision": "my/branch"}),
        (f"hf://org/repo@{COMMIT}", {"revision": COMMIT, "commit": COMMIT}),
        ("hf://datasets/org/repo/a%20b.bin", {"dataset": True, "path": "a%20b.bin"}),
        ("https://huggingface.co/org/repo?library=transformers", {}),
        ("https://huggingface.co/org/repo/tree/v1/sub", {"revision": "v1", "path": "sub"}),
        ("https://hf.co/org/repo/blob/main/a%20b.bin", {"path": "a b.bin"}),
        ("https://huggingface.co/datasets/org/repo/resolve/main/w?download=true", {"dataset": True, "path": "w"}),
        ("org/repo", {"bare": True}),
    ],
)
def test_hub_addresses(text, fields):
    address = parse_address(text)
    assert address == Address("hub", "org/repo", **fields)
    assert parse_address(str(address)) == msgspec.structs.replace(address, bare=False)
    assert msgspec.json.decode(msgspec.json.encode(address), type=Address) == address


@pytest.mark.parametrize("text", ["org/repo", "./org/absent", "absent", "a/b/c", "é $x {y} 'z'/#?", "~nobody-here/x"])
def test_local_paths_are_relative_to_the_working_directory(tmp_path, monkeypatch, text):
    (tmp_path / "org/repo").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert parse_address(text) == Address("local", str(tmp_path / text))


def test_home_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert parse_address("~/model").location == str(tmp_path / "model")


def test_a_url_is_printed_without_its_secrets():
    address = parse_address("https://me:secret@example.org:8443/w.bin?signature=secret")
    assert str(address) == repr(address) == "https://example.org:8443/w.bin"


def test_plain_http_is_taken_on_loopback_or_with_a_digest():
    assert parse_address("http://localhost:8000/w.bin").kind == "url"
    assert parse_address("http://example.org/w.bin", sha256=SHA256.upper()).sha256 == SHA256


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "not a source"),
        ("a\0b", {}, "not a source"),
        ("hf://gpt2", {}, "not an address on the Hub"),
        ("hf://datasets/org", {}, "not an address on the Hub"),
        ("hf://me:secret@org/repo", {}, "not an address on the Hub"),
        ("https://huggingface.co/org/repo/discussions/3?token=secret", {}, "not an address on the Hub"),
        ("s3://me:secret@bucket/w.bin", {}, "s3:// sources are not supported"),
        ("https://me:secret/x@example.org/w.bin", {}, "no valid host"),
        ("http://me:secret@example.org/w.bin", {}, "not encrypted"),
        ("hf://org/repo@v1", {"revision": "v2"}, "in one place"),
        ("./model", {"revision": "v1"}, "only for a source on the Hub"),
        ("https://example.org/w.bin", {"revision": "v1"}, "only for a source on the Hub"),
        ("hf://org/repo", {"sha256": SHA256}, "only for a URL"),
        ("https://example.org/w.bin", {"sha256": "abc"}, "64 hexadecimal"),
    ],
)
def test_bad_addresses(text, options, message):
    with pytest.raises(InputError, match=message) as raised:
        parse_address(text, **options)
    assert "secret" not in str(raised.value)


def test_reading_a_pinned_config_imports_no_network_library(tmp_path):
    (tmp_path / "ckptflow.lock").write_text(f'{{"commits": {{"hf://org/repo@main": "{COMMIT}"}}}}')
    code = """
import sys, pathlib, ckptflow.stages.download, ckptflow.stages.upload
from ckptflow.hub import check_repo_name
from ckptflow.sources import inventory, parse_address, pin
check_repo_name("me/model")
inventory(pin(parse_address("org/repo"), pathlib.Path("ckptflow.lock")), None)
print(sorted({"huggingface_hub", "httpx2", "tenacity", "numpy"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "[]\n"
