"""`ckptflow verify` on files that ckptflow did not write, or that were changed afterwards."""

import json
import re
import shutil

import peft
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file
from support.models import GOLDEN, edit_json, hf_logits, load_hf, save_tiny
from support.routes import convert, edit_yaml, hf_tensors, rewrite_gguf, rewrite_torch, rope
from support.training import save_adapter, save_base
from torch.nn.functional import kl_div, pad

from ckptflow.cli import main


def verify(source, converted, *options):
    result = CliRunner().invoke(main, ["verify", str(source), str(converted), *options], catch_exceptions=False)
    return result.exit_code, result.stdout if "--json" in options else result.output


@pytest.fixture
def source(tmp_path):
    return save_tiny(tmp_path / "source")


def rewrite_hf(folder, change):
    tensors = change({name: tensor.clone() for name, tensor in hf_tensors(folder).items()})
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gpt2", "codegen"])
def test_save_pretrained_passes_and_the_drift_is_what_transformers_measures(tmp_path, model_type):
    source, converted = save_tiny(tmp_path / "source", model_type), tmp_path / "converted"
    load_hf(source).bfloat16().save_pretrained(converted, max_shard_size="100KB")
    status, output = verify(source, converted, "--json")
    record = json.loads(output)
    assert (status, record["passed"], len(record["tokens"]), record["positions"][-1]) == (0, True, 80, 199)
    assert record["function"]["max_error"] <= record["function"]["tolerance"] < 1e-3
    assert any("no tokenizer" in note for note in record["notes"])
    before, after = (hf_logits(at, record["drift"]["tokens"]).double().log_softmax(-1) for at in (source, converted))
    assert record["drift"]["kl"] == pytest.approx(
        float(kl_div(after, before, log_target=True, reduction="batchmean")), rel=2e-3
    )
    assert record["drift"]["top1"] == float((before.argmax(-1) == after.argmax(-1)).double().mean())


@pytest.mark.parametrize(
    ("source", "converted", "options"),
    [
        ("llama/hf", "llama/lit-llama.pth", []),
        ("llama/lit-llama.pth", "llama/lit-llama.pth", ["--set", "heads=4"]),
        ("llmc/gpt2_fp32.bin", "llmc/gpt2_bf16.bin", []),
    ],
)
def test_the_original_tools_files_pass(source, converted, options):
    status, output = verify(GOLDEN / source, GOLDEN / converted, *options)
    assert status == 0 and "passed: logits within" in output


def test_the_original_script_fails_where_it_ignores_eps(tmp_path):
    source = shutil.copytree(GOLDEN / "llama/hf", tmp_path / "source")
    edit_json(source / "config.json", rms_norm_eps=1e-6)
    status, output = verify(source, GOLDEN / "llama/lit-llama.pth")
    assert status == 1 and "wte.weight" in output


def resized(rows, value=0.0, names=("lm_head.weight", "model.embed_tokens.weight")):
    return lambda tensors: tensors | {name: pad(tensors[name], (0, 0, 0, rows - 301), value=value) for name in names}


def compiled(tensors):
    return {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()}


def config(**fields):
    return lambda folder: edit_json(folder / "config.json", **fields)


def lit_config(**fields):
    return lambda folder: edit_yaml(folder / "model_config.yaml", **fields)


def gguf_keys(keys):
    return lambda folder: rewrite_gguf(folder / "model.gguf", keys)


def grown(value):
    return lambda folder: (rewrite_hf(folder, resized(320, value)), config(vocab_size=320)(folder))


DIFFERENCES = [
    ("hf", config(rms_norm_eps=1e-6), "eps is 1e-06"),
    ("hf", config(num_hidden_layers=1), "layers is 1"),
    ("hf", config(num_key_value_heads=3), "does not fit"),
    ("hf", config(max_position_embeddings=100), "context is 100"),
    ("hf", config(model_type="mistral", sliding_window=150), "sliding windows"),
    ("hf", config(model_type="gemma"), "logits differ"),
    ("hf", config(tie_word_embeddings=True), "tie_word_embeddings"),
    ("hf", config(is_causal=False), "is_causal"),
    ("hf", config(auto_map={"AutoModelForCausalLM": "modeling_own.Model"}), "auto_map"),
    ("hf", config(**rope("dynamic", factor=2.0)), "dynamic"),
    ("hf", grown(1.0), "neither zero nor"),
    ("hf", lambda at: rewrite_hf(at, resized(320)), "has 320 rows"),
    ("hf", lambda at: rewrite_hf(at, resized(200, names=["lm_head.weight"])), "lm_head.weight has 200 rows"),
    ("hf", lambda at: rewrite_hf(at, lambda t: t | {"score.weight": torch.ones(2)}), "unexpected: score.weight"),
    ("hf", lambda at: rewrite_hf(at, lambda t: {k: t[k] for k in t if k != "lm_head.weight"}), "missing: lm_head"),
    ("hf", lambda at: rewrite_hf(at, compiled), "transformers finds these tensors missing"),
    ("hf", config(architectures=["LlamaForSequenceClassification"]), "architectures is"),
    ("hf", config(dtype="float16"), "dtype is float16"),
    ("hf", config(hidden_size="wide"), "transformers rejects"),
    ("hf", config(model_type="unheard_of"), "no causal language model"),
    ("hf", lambda at: edit_json(at / "tokenizer.json", decoder=None), "FAILED: .*(decod|tokenizer)"),
    ("hf", lambda at: edit_json(at / "generation_config.json", eos_token_id=7), "stop|generation_config"),
    ("hf", lambda at: (at / "generation_config.json").unlink(), "generation_config"),
    ("litgpt", lambda at: rewrite_torch(at / "lit_model.pth", compiled), "missing"),
    ("meta", lambda at: rewrite_torch(at / "consolidated.00.pth", compiled), "missing"),
    ("gguf", gguf_keys({"llama.rope.scaling.type": "longrope"}), "longrope"),
    ("gguf", gguf_keys({"llama.rope.freq_base": 10000}), "needs a value of type float"),
    ("litgpt", lit_config(name="Gemma-2b"), "name"),
    ("litgpt", lit_config(rope_adjustments="llama3"), "does not fit"),
    ("litgpt", lit_config(norm_1=False), "norm_1"),
    ("litgpt", lit_config(rope_indices=[1, 0]), "rope_indices"),
    ("litgpt", lit_config(rope_adjustments={"factor": 2.0}), "RoPE"),
    ("litgpt", lambda at: rewrite_torch(at / "lit_model.pth", resized(9, names=["lm_head.weight"])), "has 9 rows"),
    ("meta", lambda at: edit_json(at / "params.json", use_scaled_rope=True), "RoPE"),
    ("meta", lambda at: edit_json(at / "params.json", remove=["ffn_dim_multiplier"]), "MLP"),
    ("gguf", gguf_keys({"llama.rope.freq_base": 1e5}), "RoPE"),
    ("gguf", gguf_keys({"llama.rope.scaling.attn_factor": 2.0}), "attn_factor"),
    ("gguf", gguf_keys({"llama.attention.scale": 0.5}), "attention.scale"),
    ("gguf", gguf_keys({"llama.attention.causal": False}), "attention.causal"),
    ("gguf", gguf_keys({"llama.attention.value_length": 8}), "value_length"),
]


@pytest.mark.parametrize(("to", "change", "message"), DIFFERENCES, ids=[f"{to}, {text}" for to, _, text in DIFFERENCES])
def test_a_difference_exits_1_whatever_the_manifest_says(source, tmp_path, to, change, message):
    change(converted := convert(source, to, tmp_path / "out").folder)
    status, output = verify(source, converted, "--json")
    assert (status, json.loads(output)["passed"]) == (1, False)
    assert re.search(message, json.loads(output)["verdict"])


@pytest.mark.parametrize(
    ("to", "change"),
    [
        ("hf", grown(0.0)),
        ("hf", config(sliding_window=5, norm_epsilon=1)),
        ("gguf", gguf_keys({"llama.attention.causal": True, "llama.expert_count": 0})),
    ],
)
def test_what_changes_nothing_passes(source, tmp_path, to, change):
    change(converted := convert(source, to, tmp_path / "out").folder)
    assert verify(source, converted)[0] == 0


def test_a_row_that_overflowed_in_float16_fails_though_torch_rounds_it_so(source, tmp_path):
    def with_a_large_value(tensors):
        tensors["model.embed_tokens.weight"][298, 3] = 1e5
        return tensors

    rewrite_hf(source, with_a_large_value)
    load_hf(source).half().save_pretrained(tmp_path / "converted")
    status, output = verify(source, tmp_path / "converted")
    assert status == 1 and "overflowed to infinity in model.embed_tokens.weight" in output


def test_quantising_a_float16_copy_passes_and_is_named(source, tmp_path):
    half = convert(source, "gguf", tmp_path / "half", dtype="float16", verify="none").folder
    twice = convert(half, "gguf", tmp_path / "twice", dtype="q8_0", verify="none").folder
    once = convert(source, "gguf", tmp_path / "once", dtype="q8_0", verify="none").folder
    (status, output), (direct_status, direct_output) = verify(source, twice), verify(source, once)
    assert (status, direct_status) == (0, 0)
    assert "after a first rounding to float16" in output and "first rounding" not in direct_output


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (1 + 1e-5, 1)])
def test_pefts_own_merge_passes_though_its_arithmetic_differs(tmp_path, factor, status):
    save_adapter(base := save_base(tmp_path / "base"), tmp_path / "adapter")
    merged = peft.PeftModel.from_pretrained(load_hf(base), tmp_path / "adapter").merge_and_unload()
    merged.model.layers[1].mlp.down_proj.weight.data[3] *= factor
    merged.save_pretrained(tmp_path / "merged")
    assert verify(tmp_path / "adapter", tmp_path / "merged", "--base", str(base))[0] == status


def test_experts_may_be_fused_where_the_source_has_them_apart(tmp_path):
    source = save_tiny(tmp_path / "source", "olmoe", num_experts=5, num_experts_per_tok=2)
    load_hf(source).half().save_pretrained(tmp_path / "fused", save_original_format=False)
    assert hf_tensors(source).keys() != hf_tensors(tmp_path / "fused").keys()
    assert verify(source, tmp_path / "fused")[0] == 0


@pytest.mark.parametrize(("model_type", "to"), [("llama", "hf"), ("gpt2", "hf"), ("gpt2", "gguf"), ("gpt2", "llmc")])
def test_another_model_exits_1(source, tmp_path, model_type, to):
    other = convert(save_tiny(tmp_path / "other", model_type, seed=1), to, tmp_path / "out", verify="none").folder
    status, output = verify(source, other)
    assert status == 1 and "FAILED" in output


@pytest.mark.parametrize(("changes", "status"), [({}, 0), ({"attention_dropout": 0.5}, 1)])
def test_an_undeclared_models_config_must_be_the_sources_however_it_is_spelt(tmp_path, changes, status):
    source, converted = save_tiny(tmp_path / "source", "stablelm"), tmp_path / "converted"
    edit_json(source / "config.json", remove=["rope_parameters", "use_qkv_bias"], rope_theta=5e5)
    load_hf(source).half().save_pretrained(converted)
    edit_json(converted / "config.json", **changes)
    found, output = verify(source, converted)
    assert found == status and ("attention_dropout" if status else "passed: logits within") in output


@pytest.mark.parametrize("to", ["hf", "litgpt", "meta", "lit-llama", "gguf", "llmc"])
def test_an_unreadable_file_exits_2(tmp_path, to):
    source = save_tiny(tmp_path / "source", "gpt2" if to == "llmc" else "llama")
    converted = convert(source, to, tmp_path / "out", verify="none").folder
    weights = max(converted.iterdir(), key=lambda path: path.stat().st_size)
    weights.write_bytes(weights.read_bytes()[:-1000])
    status, output = verify(source, converted)
    assert status == 2 and weights.name in output
