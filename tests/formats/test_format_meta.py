"""Meta's folders, split here as its model-parallel layers split them."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from sentencepiece import SentencePieceProcessor
from support.models import edit_json, hf_logits, save_tiny
from support.routes import assert_same_bits, convert, hf_tensors, index_of, paired, rewrite_torch, rope
from support.tokenizers import write_sentencepiece, write_tiktoken

from ckptflow import InputError
from ckptflow.formats.meta.params import ROPE_FACTORS

CONTEXT = {"context": 200}
SIZES = {"hidden_size": 128, "num_attention_heads": 8, "intermediate_size": 448, "vocab_size": 600}
PARAMS = {"dim": 128, "n_layers": 2, "n_heads": 8, "vocab_size": -1, "multiple_of": 32, "ffn_dim_multiplier": 1.3}
# Meta's name: transformers' name, and the axis that ranks split
LAYER = {
    "attention_norm": ("input_layernorm", None),
    "ffn_norm": ("post_attention_layernorm", None),
    "attention.wq": ("self_attn.q_proj", 0),
    "attention.wk": ("self_attn.k_proj", 0),
    "attention.wv": ("self_attn.v_proj", 0),
    "attention.wo": ("self_attn.o_proj", 1),
    "feed_forward.w1": ("mlp.gate_proj", 0),
    "feed_forward.w2": ("mlp.down_proj", 1),
    "feed_forward.w3": ("mlp.up_proj", 0),
}


def ranks_of(hf, shards, embedding_axis, kv_heads):
    names = {
        f"layers.{n}.{meta}": (f"model.layers.{n}.{name}", axis)
        for meta, (name, axis) in LAYER.items()
        for n in range(2)
    }
    names |= {
        "tok_embeddings": ("model.embed_tokens", embedding_axis),
        "norm": ("model.norm", None),
        "output": ("lm_head", 0),
    }
    ranks = [{} for _ in range(shards)]
    for meta, (name, axis) in names.items():
        tensor = hf.get(f"{name}.weight", hf["model.embed_tokens.weight"])
        if meta.endswith(("wq", "wk")):
            tensor = paired(tensor, len(tensor) // 16)
        count = 1 if axis is None else min(shards, kv_heads) if meta.endswith(("wk", "wv")) else shards
        for n, rank in enumerate(ranks):
            rank[f"{meta}.weight"] = tensor.chunk(count, axis or 0)[n * count // shards].clone()
    return ranks


def save_meta(root, shards=1, embedding_axis=1, kv_heads=2, **settings):
    """The Hugging Face folder, and Meta's made from it."""
    hf = save_tiny(root / "hf", dtype=torch.bfloat16, tokenizer=False, num_key_value_heads=kv_heads, **SIZES | settings)
    (meta := root / "llama" / "7B").mkdir(parents=True)
    for n, rank in enumerate(ranks_of(hf_tensors(hf), shards, embedding_axis, kv_heads)):
        torch.save(rank | {"rope.freqs": torch.ones(8)}, meta / f"consolidated.{n:02}.pth")
    (meta / "params.json").write_text(json.dumps(PARAMS | ({} if kv_heads == 8 else {"n_kv_heads": kv_heads})))
    return hf, meta


@pytest.mark.parametrize("embedding_axis", [0, 1])
@pytest.mark.parametrize(("shards", "kv_heads"), [(1, 2), (2, 2), (2, 8), (4, 1), (4, 2), (8, 2), (8, 8)])
def test_shards_join_into_the_original(tmp_path, shards, kv_heads, embedding_axis):
    hf, meta = save_meta(tmp_path, shards, embedding_axis, kv_heads, tie_word_embeddings=kv_heads == 2)
    result = convert(meta, "hf", tmp_path / "out", overrides=CONTEXT).folder
    assert_same_bits(hf_tensors(result), hf_tensors(hf))
    assert torch.equal(hf_logits(result), hf_logits(hf))


def test_what_we_write_is_one_rank(tmp_path):
    hf, _ = save_meta(tmp_path, **rope("llama3", 5e5))
    result = convert(hf, "meta", tmp_path / "out").folder
    assert_same_bits(torch.load(result / "consolidated.00.pth", weights_only=True), *ranks_of(hf_tensors(hf), 1, 0, 2))
    params = json.loads((result / "params.json").read_text())
    mlp, multiple = int(params.get("ffn_dim_multiplier", 1) * int(2 * 4 * 128 / 3)), params["multiple_of"]
    assert (-(-mlp // multiple) * multiple, params["rope_theta"], params["use_scaled_rope"]) == (448, 5e5, True)


@pytest.mark.parametrize("factor", [8.0, 32.0])
def test_scaled_rope_takes_its_factor_from_the_user(tmp_path, factor):
    hf, meta = save_meta(tmp_path, **rope("llama3", 5e5, factor=factor))
    edit_json(meta / "params.json", use_scaled_rope=True, rope_theta=5e5)
    with pytest.raises(InputError, match="--set rope_factor=N"):
        index_of(meta, **CONTEXT)
    result = convert(meta, "hf", tmp_path / "out", overrides=CONTEXT | {"rope_factor": factor}).folder
    assert torch.equal(hf_logits(result), hf_logits(hf))


@pytest.mark.parametrize("factor", [8.0, 32.0])
def test_scaled_rope_is_loaded_by_the_code_that_has_it_and_another_factor_is_noted(tmp_path, monkeypatch, factor):
    monkeypatch.setitem(ROPE_FACTORS, (128, 2), factor)  # as if Meta had published this size
    hf, _ = save_meta(tmp_path, **rope("llama3", 5e5, factor=factor))
    result = convert(hf, "meta", tmp_path / "out")
    assert result.usage.startswith("from llama_models.llama3.generation import Llama3; generator = Llama3.build(")
    assert any("Meta's code scales RoPE by 8" in note for note in result.manifest.notes) == (factor != 8)


def test_a_sentencepiece_model_one_level_up_becomes_a_working_tokenizer(tmp_path):
    _, meta = save_meta(tmp_path)
    write_sentencepiece(meta.parent)
    result, text = convert(meta, "hf", tmp_path / "out", overrides=CONTEXT).folder, "café 1234 日本"
    expected = SentencePieceProcessor(model_file=str(meta.parent / "tokenizer.model")).encode(text, add_bos=True)
    assert transformers.AutoTokenizer.from_pretrained(result)(text).input_ids == expected


def test_a_tiktoken_model_becomes_a_working_tokenizer(tmp_path):
    _, meta = save_meta(tmp_path, shards=2, embedding_axis=0)
    write_tiktoken(meta, 344)
    result, text = convert(meta, "hf", tmp_path / "out", overrides=CONTEXT).folder, "café 1234 日本<|eot_id|>"
    tokenizer = transformers.AutoTokenizer.from_pretrained(result)
    first, *_, last = ids = tokenizer(text).input_ids
    assert (first, last, tokenizer.decode(ids[1:])) == (344, 344 + 9, text)


def change_a_copy(name):
    return lambda meta: rewrite_torch(meta / "consolidated.01.pth", lambda rank: rank | {name: rank[name] * 2})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda meta: (meta / "consolidated.01.pth").unlink(), "consolidated.01.pth is missing"),
        (lambda meta: (meta / "consolidated.03.pth").unlink(), "consolidated.03.pth is missing"),
        (change_a_copy("norm.weight"), r"norm.weight \(shard 1\) differs"),
        (change_a_copy("layers.1.attention.wk.weight"), r"wk.weight \(shard 1\) differs"),
        (lambda meta: edit_json(meta / "params.json", quantization_args={"group_size": 32}), "quantization_args"),
        (lambda meta: edit_json(meta / "params.json", multiple_of=256), "w1.weight has shape"),
    ],
)
def test_an_inconsistent_folder_is_refused(tmp_path, damage, message):
    _, meta = save_meta(tmp_path, shards=4)
    damage(meta)
    with pytest.raises(InputError, match=message):
        index_of(meta, **CONTEXT)


def test_norms_that_drifted_apart_between_ranks_are_taken_from_the_first(tmp_path):
    hf, meta = save_meta(tmp_path, shards=2)
    drifted = {"norm.weight": hf_tensors(hf)["model.norm.weight"].float() + 1e-3}
    rewrite_torch(meta / "consolidated.01.pth", lambda rank: rank | drifted)
    result = convert(meta, "hf", tmp_path / "out", overrides=CONTEXT)
    assert_same_bits(hf_tensors(result.folder), hf_tensors(hf))
    assert any("differ by up to 0.001" in note for note in result.manifest.notes)


@pytest.mark.parametrize("window", [None, 9])
def test_mistrals_own_download_is_read(tmp_path, window):
    settings = SIZES | {"hidden_size": 96, "sliding_window": window} | rope("default", 1e4 if window else 1e6)
    hf = save_tiny(tmp_path / "hf", "mistral", torch.bfloat16, tokenizer=False, **settings)
    (source := tmp_path / "source").mkdir()
    save_file(*ranks_of(hf_tensors(hf), 1, 0, 2), source / "consolidated.safetensors")
    sizes = {"dim": 96, "n_layers": 2, "head_dim": 16, "hidden_dim": 448, "n_heads": 8, "n_kv_heads": 2}
    (source / "params.json").write_text(json.dumps(sizes | {"vocab_size": 600, "sliding_window": window}))
    result = convert(source, "hf", tmp_path / "out", overrides=CONTEXT).folder
    assert torch.equal(hf_logits(result), hf_logits(hf))
    assert transformers.AutoConfig.from_pretrained(result).model_type == "mistral"


@pytest.mark.parametrize("mlp", [352, 448, 512])
def test_a_first_generation_model_has_only_the_fields_of_that_generations_code(tmp_path, mlp):
    hf = save_tiny(tmp_path / "hf", tokenizer=False, **SIZES | {"num_key_value_heads": 8, "intermediate_size": mlp})
    write_sentencepiece(hf)
    params = json.loads((convert(hf, "meta", tmp_path / "out").folder / "params.json").read_text())
    assert params.keys() == {"dim", "n_layers", "n_heads", "vocab_size", "multiple_of", "norm_eps"}


def test_the_context_is_never_guessed(tmp_path):
    with pytest.raises(InputError, match="--set context=N"):
        index_of(save_meta(tmp_path)[1])
