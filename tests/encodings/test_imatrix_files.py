"""Importance matrices as `llama-imatrix` writes them, and files that are not the model's own."""

import gguf
import pytest
from support.ggml import llama_imatrix, llama_quantize, tensor_digests, write_imatrix
from support.models import save_tiny
from support.routes import convert

from ckptflow import InputError


def with_imatrix(wide, tmp_path, imatrix):
    return convert(wide / "source", "gguf", tmp_path / "out", dtype="q4_k_m", imatrix=imatrix, verify="none")


@pytest.fixture(scope="module")
def computed(wide, tmp_path_factory):
    folder = tmp_path_factory.mktemp("computed")
    for form in "gguf", "dat":
        options = ["--process-output", "--output-format", form]
        llama_imatrix(wide / "native/model.gguf", folder / f"imatrix.{form}", *options, context=32)
    return folder


@pytest.mark.parametrize("form", ["gguf", "dat"])
def test_both_formats_give_llama_quantizes_bytes(wide, computed, tmp_path, form):
    result = with_imatrix(wide, tmp_path, imatrix := computed / f"imatrix.{form}")
    expected = llama_quantize(wide / "native/model.gguf", tmp_path / "expected.gguf", "q4_k_m", imatrix)
    assert tensor_digests(result.folder / "model.gguf") == tensor_digests(expected)
    assert not any(bytes(computed) in path.read_bytes() for path in result.folder.iterdir())


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"hidden_size": 64}, r"64 values for blk\.0\.attn_\w\.weight, which needs 256"),
        ({"num_hidden_layers": 10}, r"lists blk\.9\.attn_\w\.weight, which this model does not have"),
        ({"num_hidden_layers": 2}, r"stops before blk\.2\.attn_\w\.weight"),
    ],
)
def test_one_made_for_another_model_is_refused_naming_the_tensor(wide, tmp_path, sizes, cause):
    same = {"hidden_size": 256, "intermediate_size": 96, "num_attention_heads": 8, "head_dim": 32}
    other = convert(save_tiny(tmp_path / "other", **same | sizes), "gguf", tmp_path / "native", verify="none")
    imatrix = write_imatrix(tmp_path / "other.gguf", other.folder / "model.gguf")
    with pytest.raises(InputError, match=rf"other\.gguf: was made for another model: it .*{cause}"):
        with_imatrix(wide, tmp_path, imatrix)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("file", "length", "cause"),
    [
        ("imatrix.dat", 5000, "truncated"),
        ("imatrix.dat", 6, "truncated"),
        ("imatrix.gguf", 50_000, "truncated"),
        ("imatrix.gguf", 0, "empty"),
        ("native/model.gguf", None, "not an importance matrix"),
        ("source/config.json", None, "not an importance matrix"),
        ("source/model.safetensors", None, "not an importance matrix"),
    ],
)
def test_a_damaged_or_different_file_is_named(wide, computed, tmp_path, file, length, cause):
    (tmp_path / "given").write_bytes(((wide if "/" in file else computed) / file).read_bytes()[:length])
    with pytest.raises(InputError, match=f"given: .*{cause}"):
        with_imatrix(wide, tmp_path, tmp_path / "given")


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1])
def test_an_impossible_importance_is_named(wide, tmp_path, value):
    imatrix = write_imatrix(tmp_path / "given.gguf", wide / "native/model.gguf")
    next(t for t in gguf.GGUFReader(imatrix, "r+").tensors if t.name == "blk.4.ffn_up.weight.in_sum2").data[0, 9] = (
        value
    )
    with pytest.raises(InputError, match=r"given\.gguf: damaged: the importance of blk\.4\.ffn_up\.weight"):
        with_imatrix(wide, tmp_path, imatrix)
