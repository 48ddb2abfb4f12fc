"""torch files as training code, other savers and other Pythons write them."""

import argparse
import collections
import io
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckptflow.containers.registry import read_state_dict
from ckptflow.errors import InputError

BASE = torch.arange(120.0)
WEIGHTS = {"a.weight": BASE[:12].view(3, 4), "a.bias": BASE[12:15].half(), "b.weight": BASE.view(10, 12).t()}
both_forms = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


class Attributes(dict):
    pass


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def save(folder, root, is_zip=True, **options):
    torch.save(root, path := folder / "model.pt", _use_new_zipfile_serialization=is_zip, **options)
    return path


@both_forms
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_protocol_and_dtype(tmp_path, contents, is_zip, protocol):
    dtypes = ("float64", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
    tensors = WEIGHTS | {name: BASE[:6].to(getattr(torch, name)) for name in dtypes}
    tensors |= {"scalar": BASE[7], "empty": torch.empty(0, 3), "parameter": torch.nn.Parameter(BASE + 1)}
    tensors |= {"uint16": BASE.to(torch.uint16)} if is_zip else {}
    assert contents(save(tmp_path, tensors, is_zip, pickle_protocol=protocol)) == contents(tensors)


def test_integer_storage_keys_in_protocol_5(tmp_path, contents):
    """As the streaming savers of lit-llama and LitGPT write them."""
    storages = []

    class Streaming(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, torch.storage.TypedStorage):
                storages.append(value._untyped_storage)
                return "storage", getattr(torch, value._pickle_storage_type()), len(storages) - 1, "cpu", value._size()
            return None

    Streaming(stream := io.BytesIO(), protocol=5).dump(WEIGHTS)
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        for key, storage in enumerate(storages):
            archive.writestr(f"model/data/{key}", bytes(storage))
        archive.writestr("model/data.pkl", stream.getvalue())
    assert contents(tmp_path / "model.pt") == contents(WEIGHTS)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=4), st.integers(0, 11))
def test_any_view_of_a_storage(tmp_path_factory, contents, axes, offset):
    tensors = {"view": BASE.as_strided([size for size, _ in axes], [step for _, step in axes], offset)}
    assert contents(save(tmp_path_factory.getbasetemp(), tensors)) == contents(tensors)


def with_attribute(tensor):
    tensor = tensor.clone()
    tensor.note = "kept by torch in a wrapper call"
    return tensor


MOMENTS = {f"{name}.{kind}": tensor + 1 for name, tensor in WEIGHTS.items() for kind in ("exp_avg", "exp_avg_sq")}
CLUTTER = {"args": argparse.Namespace(lr=0.1, out=Path()), "rng": (np.arange(3), {1, 2}, b"x"), (1, 2): 3.5, 7: 1j}
NESTINGS = {
    "beside clutter": {"model": WEIGHTS, "loss": torch.tensor(1.0), **CLUTTER},
    "under any key": {"net": WEIGHTS, "epoch": 3},
    "two levels down": {"state": {"model": WEIGHTS}},
    "beside a moving average": {"ema": {name: t + 1 for name, t in WEIGHTS.items()}, "state_dict": WEIGHTS},
    "beside a larger optimizer state": {"model": WEIGHTS, "optimizer": {"state": MOMENTS}},
    "under two keys": {"best": WEIGHTS, "last": WEIGHTS},
    "in a dict subclass": Attributes(model=collections.defaultdict(list, WEIGHTS)),
    "as Python 2 wrote an OrderedDict": Call(collections.OrderedDict, ([list(item) for item in WEIGHTS.items()],)),
    "with attributes": {name: with_attribute(tensor) for name, tensor in WEIGHTS.items()},
}


@both_forms
@pytest.mark.parametrize("nesting", NESTINGS)
def test_the_weights_are_found(tmp_path, contents, is_zip, nesting):
    assert contents(save(tmp_path, NESTINGS[nesting], is_zip)) == contents(WEIGHTS)


@both_forms
def test_a_pickle_that_would_run_code_runs_none(tmp_path, contents, is_zip, monkeypatch):
    proof = tmp_path / "ran"
    (tmp_path / "bundled.py").write_text(f"open({str(proof)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    calls = [
        Call(os.mkdir, (str(proof),)),
        Call(exec, ("import bundled",)),
        Call(subprocess.call, (["touch", str(proof)],)),
        Call(torch._tensor._rebuild_from_type_v2, (os.mkdir, torch.Tensor, (str(proof),), {})),
        Call(pickle.loads, (b"cbundled\nanything\n.",)),
    ]
    assert contents(save(tmp_path, {"model": WEIGHTS, "extras": calls}, is_zip)) == contents(WEIGHTS)
    assert not proof.exists()
    assert "bundled" not in sys.modules


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("root", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), "holds no weights; save the model's state_dict"),
        (lambda: {"teacher": WEIGHTS, "student": dict(WEIGHTS)}, r"several sets of weights \(teacher, student\)"),
        (lambda: {"w": torch.eye(2).to_sparse()}, "w is not a plain dense tensor"),
        (lambda: {"w": torch.empty(2, device="meta")}, "w is not a plain dense tensor"),
        (lambda: {"w": torch.ones(2, dtype=torch.complex64)}, "w is not a plain dense tensor"),
        (lambda: {"w": BASE._neg_view()}, "w is not a plain dense tensor"),
        (lambda: WEIGHTS | {"packed": (torch.quantize_per_tensor(BASE, 1, 0, torch.qint8),)}, "already quantised"),
    ],
)
def test_what_is_no_plain_state_dict_is_refused(tmp_path, root, message):
    with pytest.raises(InputError, match=message):
        read_state_dict(save(tmp_path, root()))


@pytest.mark.parametrize(
    ("member", "change", "compression", "message"),
    [
        ("data/0", lambda data: data, zipfile.ZIP_DEFLATED, "data/0 is compressed"),
        ("data/0", lambda data: data[:-4], zipfile.ZIP_STORED, "data/0 is truncated: expected 480 bytes, found 476"),
        ("byteorder", lambda data: b"big", zipfile.ZIP_STORED, "big-endian"),
    ],
)
def test_members_that_torch_would_misread_are_refused(tmp_path, member, change, compression, message):
    with zipfile.ZipFile(save(tmp_path, WEIGHTS)) as old, zipfile.ZipFile(tmp_path / "new.pt", "w") as new:
        for name in old.namelist():
            is_changed = name == f"model/{member}"
            new.writestr(name, change(old.read(name)) if is_changed else old.read(name), is_changed * compression)
    with pytest.raises(InputError, match=message):
        read_state_dict(tmp_path / "new.pt")
