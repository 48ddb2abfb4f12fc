"""Right conversions pass with room to spare, and the passes that judge them give the real programs' logits."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support.models import DISTILGPT2, GOLDEN, GPT2, SMOLLM2, edit_json, hf_logits, save_tiny
from support.routes import convert, index_of, real_folder, rope

from ckptflow.formats import FORMATS
from ckptflow.stages.remap import obstacles
from ckptflow.tokenizer import Tokenizer
from ckptflow.verification.files import Files
from ckptflow.verification.network import Network
from ckptflow.verification.readings import open_checkpoint
from ckptflow.verification.readings.base import Opening
from ckptflow.verification.sample import Sample, default_sample
from ckptflow.verification.workers import working


def assert_room_to_spare(record):
    assert record.function.max_error <= record.function.tolerance / 4


@pytest.mark.parametrize(
    ("repo", "to", "dtype"),
    [
        (repo, to, dtype)
        for repo, formats in {
            GPT2: ("gguf", "hf", "llmc"),
            DISTILGPT2: ("llmc", "gguf", "hf"),
            SMOLLM2: ("meta", "litgpt", "hf"),
        }.items()
        for to, dtype in zip(
            (*formats, "gguf", "gguf"), ("float32", "float16", "bfloat16", "q8_0", "q4_0"), strict=True
        )
    ],
)
def test_real_models_pass_in_every_dtype(roomy_path, repo, to, dtype):
    assert_room_to_spare(convert(f"hf://{repo}", to, roomy_path / "out", dtype=dtype).verification)


def test_a_real_model_does_not_magnify_the_noise_of_folding_eps(roomy_path):
    source = shutil.copytree(real_folder(SMOLLM2), roomy_path / "source", copy_function=shutil.copyfile)
    edit_json(source / "config.json", rope_theta=10000, rms_norm_eps=1e-6)  # LLaMA 1's
    function = convert(source, "lit-llama", roomy_path / "out", dtype="float32").verification.function
    assert 0 < function.max_error < function.tolerance / 20


def random_model(rng):
    model_type = rng.choice(["llama", "llama", "llama", "mistral", "qwen2", "qwen3", "gpt2", "gpt2", "gptj", "codegen"])
    size, layers = rng.choice([8, 12, 16, 32]), rng.randint(1, 4)
    settings = {"vocab_size": rng.choice([301, 333, 411]), "tie_word_embeddings": rng.random() < 0.6}
    if model_type in ("gpt2", "gptj", "codegen"):
        heads = rng.choice([4, 8] if model_type == "codegen" else [1, 3, 4, 5])
        settings |= {"n_embd": heads * size, "n_head": heads, "n_layer": layers, "n_positions": rng.randint(1, 300)}
        settings |= {"n_inner": rng.choice([None, None, 50])}
        return model_type, settings | ({} if model_type == "gpt2" else {"rotary_dim": rng.choice([2, 6, size])})
    heads, kv_heads = rng.choice([(2, 1), (3, 3), (6, 2), (6, 3), (8, 2), (5, 1)])
    context = rng.choice([7, 200, 4096, 131072])
    ropes = [
        rope("default", rng.uniform(1e3, 1e6)),
        rope("llama3", 5e5, factor=rng.choice([8.0, 32.0])),
        rope("linear", factor=rng.uniform(1.1, 8)),
        rope("yarn", 1e6, factor=4.0, original_max_position_embeddings=max(context // 4, 2)),
    ]
    settings |= rng.choice(ropes) if rng.random() < 0.5 else {}
    settings |= {"sliding_window": rng.choice([None, 5, 100])} if model_type == "mistral" else {}
    return model_type, settings | {
        "hidden_size": heads * size,
        "intermediate_size": rng.choice([50, 130, 224]),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": rng.choice([size, size, size, 20]),
        "max_position_embeddings": context,
        "rms_norm_eps": rng.choice([1e-5, 1e-6, 3e-4]),
    }


@pytest.mark.parametrize("seed", [*range(60), *(pytest.param(n, marks=pytest.mark.slow) for n in range(60, 200))])
def test_random_shapes_pass(roomy_path, seed):
    rng = random.Random(seed)
    model_type, settings = random_model(rng)
    dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
    source = save_tiny(roomy_path / "source", model_type, dtype, seed=seed, **settings)
    model = index_of(source).model
    able = [name for name in FORMATS if not obstacles(name, model)]
    to = rng.choices(able, [{"hf": 1, "lit-llama": 12}.get(name, 3) for name in able])[0]  # the last is seldom able
    refused = ["fp8"] * (model_type == "gpt2") + ["4bit", "6bit", "8bit"] * bool(model.spec.width % 64)
    dtype = rng.choice([name for name in FORMATS[to].dtypes if name not in refused])
    assert_room_to_spare(convert(source, to, roomy_path / "out", dtype=dtype).verification)


def layerwise_logits(source, tokens, **overrides):
    index = index_of(source, **overrides)
    opened = open_checkpoint(index.source.checkpoint, Opening(Files([]), index.model.facts, is_source=True))
    with working(1) as workers:
        network = Network(opened.read(opened.weights), workers)
        return network.logits(network.scores(network.run(Sample(tokens, list(range(len(tokens))), len(tokens)))))


@pytest.mark.parametrize(
    ("source", "via", "overrides"),
    [
        ("llama/lit-llama.pth", None, {"heads": 4}),
        ("llmc/gpt2_fp32.bin", None, {}),
        ("llmc/gpt2_bf16.bin", None, {}),
        ("llama/hf", None, {}),
        ("llama/hf", "meta", {"context": 64}),
        ("llama/hf", "litgpt", {}),
        ("llama/hf", "gguf", {}),
    ],
)
def test_the_passes_give_the_golden_logits(tmp_path, source, via, overrides):
    expected = load_file(GOLDEN / source.split("/")[0] / "expected.safetensors")
    place = convert(GOLDEN / source, via, tmp_path / "out", verify="none").folder if via else GOLDEN / source
    found = layerwise_logits(place, expected["tokens"].tolist(), **overrides)
    torch.testing.assert_close(found, expected["logits"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", rope("llama3", original_max_position_embeddings=32)),
        ("llama", rope("linear", factor=3.0) | {"attention_bias": True, "mlp_bias": True}),
        ("llama", rope("dynamic", factor=3.0)),
        ("qwen3", rope("yarn", factor=4.0, original_max_position_embeddings=50)),
        ("mistral", {"sliding_window": 9}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gptj", {}),
        ("codegen", {}),
    ],
)
def test_a_layer_at_a_time_equals_transformers_whole_model(tmp_path, model_type, settings):
    source, tokens = save_tiny(tmp_path, model_type, **settings), list(range(3, 300, 7))
    torch.testing.assert_close(layerwise_logits(source, tokens), hf_logits(source, tokens), atol=2e-5, rtol=0)


@pytest.mark.parametrize("context", [1, 2, 64, 65, 80, 81, 131072])
def test_the_sample_spans_the_context(context):
    tokens, positions, *_ = default_sample(Tokenizer(), 301, context)
    assert len(tokens) == len(set(positions)) == min(80, context)
    assert (positions[0], positions[-1], sorted(positions)) == (0, context - 1, positions)
