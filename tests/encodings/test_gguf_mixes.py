"""Each tensor gets the type that `llama-quantize` gives it, at depths and with names that no tiny model has."""

import re
import subprocess

import gguf
import numpy as np
import pytest
from support.ggml import write_imatrix
from support.programs import require

from ckptflow.containers.dtypes import GGUF_RECIPES
from ckptflow.formats.gguf.mixes import Mix, needs_float32

DENSE = {f"{name}.weight": (2, 256) for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")}
EXPERTS = DENSE | {"ffn_down_exps.weight": (3, 2, 256), "ffn_gate_inp.weight": (3, 256), "ffn_down_exps.bias": (3, 256)}
UNUSUAL = {
    **{f"{name}.weight": (2, 256) for name in ("attn_qkv", "attn_kv_b", "attn_q_norm", "ffn_down_shexp", "ssm_out")},
    **{f"{name}.weight": (3, 2, 256) for name in ("attn_k_b", "attn_v_b", "ffn_gate_up_exps")},
    **{f"{name}.weight": (256, 4) for name in ("ssm_conv1d", "shortconv.conv")},
    "ffn_gate_inp_shexp.weight": (1, 256),
    "ssm_a": (2, 256),
    "attn_k.weight": (2, 96),
    "ffn_down.weight": (2, 96),
}
UNTIED = {"token_embd.weight": (2, 256), "output.weight": (2, 256)}
TIED = {"token_embd.weight": (2, 256), "per_layer_token_embd.weight": (2, 96), "per_layer_model_proj.weight": (2, 256)}
# The architecture, layers, K/V heads for 8 heads, experts, each layer's tensors and the others.
MODELS = {
    "odd depth": ("llama", 35, 4, 0, DENSE, UNTIED),
    "70B": ("llama", 80, 2, 0, DENSE, TIED),
    "65B": ("llama", 80, 8, 0, DENSE, TIED),
    "72B": ("qwen2", 80, 8, 0, DENSE, UNTIED),
    "another of 80 layers": ("qwen3", 80, 2, 0, DENSE, UNTIED),
    "8 experts": ("llama", 17, 2, 8, EXPERTS, UNTIED),
    "3 experts": ("llama", 17, 2, 3, EXPERTS | UNUSUAL, TIED),
    "odd rows": ("llama", 3, 2, 0, DENSE | {"ffn_down.weight": (2, 40)}, UNTIED),
    "hybrid": ("llama", 17, [0, *[2] * 16], 0, UNUSUAL, UNTIED),
}


@pytest.mark.parametrize("model", MODELS)
def test_the_mixes_equal_llama_quantizes(tmp_path, model):
    architecture, layers, kv_heads, experts, layer, ends = MODELS[model]
    shapes = ends | {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    if model == "hybrid":
        shapes = {name: shape for name, shape in shapes.items() if not re.match(r"blk\.\d*[05]\.attn", name)}
    keys = {"block_count": layers, "context_length": 64, "embedding_length": 256, "feed_forward_length": 256}
    keys |= {"attention.head_count": 8, "attention.head_count_kv": kv_heads, "attention.layer_norm_rms_epsilon": 1e-5}
    keys |= {"expert_count": experts, "expert_used_count": min(2, experts)}
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", architecture)
    for key, value in metadata.items():
        writer.add_key_value(
            key, value, gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
    for name, shape in shapes.items():
        writer.add_tensor(name, np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    imatrix = ["--imatrix", write_imatrix(tmp_path / "imatrix.gguf", path)]

    for recipe, options in [(recipe, []) for recipe in GGUF_RECIPES] + [("q4_0", imatrix), ("iq4_xs", imatrix)]:
        if model == "odd rows" and recipe in ("q8_0", "q4_0"):
            continue  # llama-quantize gives up here
        command = [require("llama-quantize"), "--dry-run", *options, path, recipe]
        log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        changed = re.findall(r"\d\] (\S+) .* MiB \((\w+)\)", log)
        expected = {name: dtype.lower().replace("f16", "float16") for name, dtype in changed}
        mix = Mix(recipe, metadata | {"general.architecture": architecture}, has_imatrix=bool(options))
        assert mix.types(shapes) == expected, recipe
    kept = {name for name, shape in shapes.items() if needs_float32(name, shape)}
    assert shapes.keys() - expected.keys() - kept <= {"per_layer_model_proj.weight"}
