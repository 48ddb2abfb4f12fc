import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.fake_hub import Repo

from ckptflow.errors import InputError
from ckptflow.sources import describe_pin, inventory, parse_address, pin, refresh_pins

ADDRESS = parse_address("hf://org/model")


@pytest.fixture
def lock(tmp_path):
    return tmp_path / "project/ckptflow.lock"


@pytest.fixture
def repo(hub):
    hub.repos["org/model"] = Repo()
    return hub.repos["org/model"]


def test_a_pin_holds_until_it_is_refreshed(hub, repo, lock, tmp_path):
    first = repo.commit({"a": b"1"})
    pinned = pin(ADDRESS, lock)
    assert describe_pin(pinned) == f"hf://org/model is pinned to commit {first}"
    second, inode = repo.commit({"a": b"2"}), lock.stat().st_ino
    hub.requests.clear()
    assert pin(ADDRESS, lock) == pinned
    assert pin(parse_address("https://huggingface.co/org/model/blob/main/a"), lock).commit == first
    assert (hub.requests, lock.stat().st_ino) == ([], inode)

    assert refresh_pins(lock) == [f"hf://org/model@main: {first} -> {second}"]
    assert inventory(pin(ADDRESS, lock), None) != inventory(pinned, None)
    inode = lock.stat().st_ino
    assert (refresh_pins(lock), lock.stat().st_ino) == ([], inode)


def test_the_inventory_follows_the_commit_and_not_its_name(repo, lock, tmp_path):
    repo.refs["v1"] = repo.commit({"a": b"1"})
    by_tag = pin(parse_address("hf://org/model", "v1"), lock)
    assert inventory(by_tag, None) == inventory(pin(ADDRESS, lock), None)
    with pytest.raises(InputError, match="not pinned"):
        inventory(ADDRESS, None)


def test_concurrent_pins_are_all_kept_and_sorted(repo, lock):
    repo.refs = {f"branch/{number}": repo.commit({"a": bytes(number)}) for number in range(8)}
    together = threading.Barrier(len(repo.refs))

    def pin_branch(branch):
        together.wait()
        return pin(parse_address("hf://org/model", branch), lock)

    with ThreadPoolExecutor(len(repo.refs)) as pool:
        list(pool.map(pin_branch, reversed(repo.refs)))
    assert list(json.loads(lock.read_text())["commits"].values()) == list(repo.refs.values())
    assert refresh_pins(lock) == []
    assert list(lock.parent.iterdir()) == [lock]


@pytest.mark.parametrize("text", ["./model", "https://example.org/w.bin", "hf://org/model@" + "a" * 40])
def test_what_cannot_move_is_not_pinned(hub, lock, text):
    assert pin(parse_address(text), lock) == parse_address(text)
    assert not lock.exists()


@pytest.mark.parametrize("content", ["<<<<<<< HEAD", '{"commits": {"hf://org/model@main": "main"}}'])
def test_a_damaged_lock_file_is_named(hub, lock, content):
    lock.parent.mkdir()
    lock.write_text(content)
    with pytest.raises(InputError, match=r"ckptflow\.lock: not a valid lock"):
        pin(ADDRESS, lock)
