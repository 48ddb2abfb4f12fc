"""Converting on the file systems of clusters and containers, each imitated by the one way in which it differs."""

import errno
import fcntl
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.folders import names_in
from support.models import GOLDEN, folder_bytes

import ckptflow
from ckptflow.stages import publish
from ckptflow.system import locks

LLAMA = GOLDEN / "llama/hf"


def convert(output, dtype="native", **options):
    return ckptflow.convert(LLAMA, "hf", output, dtype=dtype, verify="none", **options)


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.fixture
def no_exchange(monkeypatch):
    monkeypatch.setattr(publish, "exchange", lambda *_: False)


@pytest.fixture
def nfs(monkeypatch, no_exchange):
    """A file that is deleted while open is renamed instead."""
    unlink = os.unlink

    def is_open(status):
        return any(file.exists() and os.path.samestat(file.stat(), status) for file in Path("/dev/fd").iterdir())

    def silly_rename(path, *, dir_fd=None):
        if not is_open(status := os.stat(path, dir_fd=dir_fd)):
            return unlink(path, dir_fd=dir_fd)
        hidden = Path(path).with_name(f".nfs{status.st_ino:024x}")
        return os.rename(path, hidden, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", silly_rename)


def test_nfs_is_left_clean(tmp_path, nfs):
    convert(tmp_path / "out")
    convert(tmp_path / "out", "float32")
    assert names_in(tmp_path) == ["out"]


def test_a_result_on_nfs_is_replaced_while_a_server_has_it_open(tmp_path, nfs):
    with (convert(tmp_path / "out").folder / "model.safetensors").open("rb"):
        assert convert(tmp_path / "out", "float32").manifest.target.dtype == "float32"
    assert [name[:4] for name in names_in(tmp_path)] == [".nfs", "out"]  # which NFS removes on closing


@pytest.fixture
def lower_layer(tmp_path, monkeypatch, no_exchange):
    """An earlier result that can be deleted but not renamed."""
    folder, rename = convert(tmp_path / "out").folder, Path.rename
    monkeypatch.setattr(Path, "rename", lambda path, to: (failing(errno.EXDEV) if path == folder else rename)(path, to))
    return folder


def test_a_result_in_an_overlays_lower_layer_is_replaced(tmp_path, lower_layer):
    convert(lower_layer, "float32")
    assert names_in(tmp_path) == ["out"]
    assert folder_bytes(lower_layer) == folder_bytes(convert(tmp_path / "fresh", "float32").folder)


def test_an_interrupted_swap_in_an_overlay_still_leaves_a_whole_result(tmp_path, lower_layer, monkeypatch):
    unlink = Path.unlink

    def interrupted(path, **options):
        unlink(path, **options)
        if path.parent == lower_layer:
            monkeypatch.setattr(Path, "unlink", unlink)
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "unlink", interrupted)
    with pytest.raises(KeyboardInterrupt):
        convert(lower_layer, "float32")
    assert names_in(tmp_path) == ["out"]
    assert folder_bytes(lower_layer) == folder_bytes(convert(tmp_path / "fresh", "float32").folder)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get)
def test_without_flock_conversions_still_exclude_each_other(tmp_path, monkeypatch, number):
    monkeypatch.setattr(fcntl, "flock", failing(number))
    with publish.staging_beside(tmp_path / "out"), pytest.raises(ckptflow.ResourceError, match="another conversion"):
        convert(tmp_path / "out")
    convert(tmp_path / "out")
    assert names_in(tmp_path) == ["out"]


@pytest.mark.parametrize("host", [socket.gethostname(), "another-node"], ids=["here", "elsewhere"])
def test_without_flock_a_killed_holder_is_outlived(tmp_path, monkeypatch, host):
    killed = f"""
import os, socket, filelock
socket.gethostname = lambda: {host!r}
(lease := filelock.SoftFileLease("lock.lease", lease_duration=0.5)).acquire()
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", killed], cwd=tmp_path, check=True)
    assert f"host={host}" in (tmp_path / "lock.lease").read_text()
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    with locks.exclusive(tmp_path / "lock", wait=False, transient=True):
        assert f"pid={os.getpid()}" in (tmp_path / "lock.lease").read_text()
    assert not names_in(tmp_path)


def test_a_lock_that_its_holder_removed_meanwhile_is_taken_again(tmp_path, monkeypatch):
    flock, lock = fcntl.flock, tmp_path / "lock"

    def overtaken(file, how):
        monkeypatch.setattr(fcntl, "flock", flock)
        lock.unlink()
        flock(file, how)

    monkeypatch.setattr(fcntl, "flock", overtaken)
    with locks.exclusive(lock, wait=True), pytest.raises(BlockingIOError), locks.exclusive(lock, wait=False):
        pass


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ckptflow.ResourceError, match=r"file cannot be written to \(it is not a folder\)"):
        convert(tmp_path / "file/out")
