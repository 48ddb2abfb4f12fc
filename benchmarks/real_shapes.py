"""Plans the largest mixtures of experts, and converts two of their layers: `python -m benchmarks.real_shapes FOLDER`.

The checkpoints are sparse files of zeros with the published names and shapes, so they take no room. The results do.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from itertools import product
from math import ceil, prod
from pathlib import Path
from typing import Any

Entry = tuple[str, str, tuple[int, ...]]  # name, safetensors' dtype, shape

TOKENIZER, SHARD_BYTES, TILE = "HuggingFaceTB/SmolLM2-135M-Instruct", 5 * 10**9, 128
SIZES = {"BF16": 2, "F32": 4, "F8_E4M3": 1, "U8": 1}
_QWEN3 = {"hidden_size": 4096, "num_hidden_layers": 94, "num_attention_heads": 64, "head_dim": 128}
_YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
_DEEPSEEK = {"max_position_embeddings": 163840, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [TILE, TILE]}
# Each is its config class's default, but for these keys.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3-235B-A22B": ("qwen3_moe", _QWEN3 | {"moe_intermediate_size": 1536, "norm_topk_prob": True}),
    "gpt-oss-120b": ("gpt_oss", {}),
    "gpt-oss-120b-mxfp4": ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}),
    "DeepSeek-V3": ("deepseek_v3", _DEEPSEEK),
    "DeepSeek-V3-fp8": ("deepseek_v3", _DEEPSEEK | {"quantization_config": _FP8}),
}
_PLAN = """
import sys, msgspec
from ckptflow.sources import parse_address
from ckptflow.records.settings import Overrides, Target
from ckptflow.stages.download import download
from ckptflow.stages.load import load
from ckptflow.stages.remap import remap
index = load(download(parse_address(sys.argv[1]), identify=False), Overrides())
plan = remap(index, Target(sys.argv[2], "native"))
print(len(plan.tensors), "tensors of", sum(len(tensor.view.pieces) for tensor in plan.tensors), "pieces")
"""


def _apart(name: str, shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
    owner, _, fused = name.rpartition(".")
    parts = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
    for expert, part in product(range(shape[0]), parts):
        yield f"{owner}.{expert}.{part}.weight", (shape[1] // len(parts), shape[2])


def _stored(name: str, shape: tuple[int, ...], method: str | None) -> list[Entry]:
    if method == "mxfp4" and len(shape) == 3:
        blocks = (shape[0], shape[2], shape[1] // 32)
        return [(f"{name}_blocks", "U8", (*blocks, 16)), (f"{name}_scales", "U8", blocks)]
    if method == "fp8" and "_proj" in name:
        return [(name, "F8_E4M3", shape), (f"{name}_scale_inv", "F32", tuple(ceil(size / TILE) for size in shape))]
    return [(name, "BF16", shape)]


def _entries(config: Any, method: str | None) -> Iterator[Entry]:
    import torch
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        is_apart = ".experts." in name and config.model_type != "gpt_oss"
        for its_name, shape in _apart(name, tuple(tensor.shape)) if is_apart else [(name, tuple(tensor.shape))]:
            yield from _stored(its_name, shape, method)


def generate(name: str, folder: Path, layers: int | None = None) -> None:
    import transformers
    from huggingface_hub import hf_hub_download

    model_type, keys = MODELS[name]
    quantisation = keys.get("quantization_config", {})
    keys = {key: value for key, value in keys.items() if value is not quantisation}
    cut = {"num_hidden_layers": layers, "first_k_dense_replace": 1} if layers else {}
    config = transformers.AutoConfig.for_model(model_type, **keys | cut)
    headers: list[dict[str, Any]] = [{}]
    ends = [0]
    for tensor, dtype, shape in _entries(config, quantisation.get("quant_method")):
        if ends[-1] > SHARD_BYTES:
            headers.append({})
            ends.append(0)
        start, ends[-1] = ends[-1], ends[-1] + SIZES[dtype] * prod(shape)
        headers[-1][tensor] = {"dtype": dtype, "shape": shape, "data_offsets": [start, ends[-1]]}
    config.update({"quantization_config": quantisation} if quantisation else {})
    config.save_pretrained(folder)
    weight_map: dict[str, str] = {}
    for number, (header, end) in enumerate(zip(headers, ends, strict=True), 1):
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        path = folder / f"model-{number:05}-of-{len(headers):05}.safetensors"
        os.truncate(path, path.write_bytes(len(text).to_bytes(8, "little") + text) + end)
        weight_map |= dict.fromkeys(header, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, file), folder / file)


def _measure(label: str, *arguments: object) -> None:
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    assert process.stdout
    said = process.stdout.readline().strip()
    process.stdout.read()
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise SystemExit(f"{label} failed")
    print(f"{label}: {usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss // 1024} MiB; {said}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--convert", metavar="LEVEL", help="convert two layers, with this level of verification")
    parser.add_argument("--only-generate", action="store_true")
    options = parser.parse_args()
    sources = {name: options.folder / (f"{name}-cut" if options.convert else name) for name in options.models}
    if options.only_generate:
        for name, source in sources.items():
            generate(name, source, 2 if options.convert else None)
        return
    if not all(source.exists() for source in sources.values()):
        # In another process: a child's peak memory starts at its parent's, and generating imports torch.
        subprocess.run([sys.executable, __file__, *sys.argv[1:], "--only-generate"], check=True)
    for name, source in sources.items():
        if not options.convert:
            for to in ("gguf", "hf"):
                _measure(f"{name}, planned for {to}", "-c", _PLAN, source, to)
            continue
        result = options.folder / "result"
        command = ["-m", "ckptflow", "convert", source, "--to", "gguf", "-o", result, "--verify", options.convert]
        _measure(f"{name}, two layers to gguf", *command)
        shutil.rmtree(result)


if __name__ == "__main__":
    main()
