"""What people run instead, each as a process of its own: `python benchmarks/peers.py PEER SOURCE OUTPUT [DTYPE]`.

The `plain_*` functions are ours: the least that a script which loads everything must do. They check nothing.
"""

import json
import sys
from pathlib import Path
from typing import Any


def _config(source: Path) -> dict[str, Any]:
    return json.loads((source / "config.json").read_text())


def _load_everything(source: Path) -> dict[str, Any]:
    import torch
    from safetensors.torch import load_file

    tensors = {}
    for path in sorted(source.glob("*.bin")):
        tensors |= torch.load(path)
    for path in sorted(source.glob("*.safetensors")):
        tensors |= load_file(path)
    return tensors


def _in_pairs(weight: Any, heads: int) -> Any:
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def transformers(source: Path, output: Path, dtype: str = "auto") -> None:
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(source, dtype=dtype).save_pretrained(output)


def compare_logits(source: Path, converted: Path) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    models = [AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) for folder in (source, converted)]
    with torch.no_grad():
        ours, theirs = (model(torch.arange(64)[None]).logits for model in models)
    print((ours - theirs).abs().max())


def litgpt(source: Path, output: Path, dtype: str | None = None) -> None:
    """Its converter knows models by name only, and writes into the folder that it reads."""
    from litgpt.config import name_to_config
    from litgpt.scripts.convert_hf_checkpoint import convert_hf_checkpoint

    config = _config(source)
    name_to_config["bench"] = name_to_config["Llama-2-7b-hf"] | {
        "n_embd": config["hidden_size"],
        "n_layer": config["num_hidden_layers"],
        "n_head": config["num_attention_heads"],
        "n_query_groups": config["num_key_value_heads"],
        "intermediate_size": config["intermediate_size"],
        "padded_vocab_size": config["vocab_size"],
    }
    for path in source.iterdir():
        (output / path.name).symlink_to(path)
    convert_hf_checkpoint(output, model_name="bench", dtype=dtype)


def litgpt_back(source: Path, output: Path) -> None:
    from litgpt.scripts.convert_lit_checkpoint import convert_lit_checkpoint

    convert_lit_checkpoint(source, output)


def gguf(source: Path, output: Path, dtype: str) -> None:
    """The tensors only: no names are mapped and no tokenizer is written."""
    import gguf as package

    names = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
    kind = package.GGMLQuantizationType[names.get(dtype, dtype.upper())]
    writer = package.GGUFWriter(output / "model.gguf", "llama")
    for name, tensor in _load_everything(source).items():
        stored_as = kind if tensor.ndim == 2 else package.GGMLQuantizationType.F32
        writer.add_tensor(name, package.quantize(tensor.float().numpy(), stored_as), raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def peft(source: Path, output: Path) -> None:
    from peft import AutoPeftModelForCausalLM

    AutoPeftModelForCausalLM.from_pretrained(source).merge_and_unload().save_pretrained(output)


def dcp_to_torch_save(source: Path, output: Path) -> None:
    from torch.distributed.checkpoint import format_utils

    format_utils.dcp_to_torch_save(source, output / "model.pt")


def zero_to_fp32(source: Path, output: Path) -> None:
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    convert_zero_checkpoint_to_fp32_state_dict(source, output, safe_serialization=True)


def transformers_fp8(source: Path, output: Path, dtype: str) -> None:
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config

    config = FineGrainedFP8Config(dequantize=True)
    AutoModelForCausalLM.from_pretrained(source, quantization_config=config, dtype=dtype).save_pretrained(output)


def mlx_lm(source: Path, output: Path, dtype: str) -> None:
    from mlx_lm import convert

    convert(str(source), str(output / "mlx"), quantize=True, q_bits=int(dtype[0]))


def compressed_tensors(source: Path, output: Path, dtype: str) -> None:
    import transformers
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    scheme = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            low, high = module.weight.data.aminmax(dim=1, keepdim=True)
            module.weight_scale.data.copy_(calculate_qparams(low, high, scheme.weights)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(output)
    compressor.update_config(str(output))


def plain_lit_llama(source: Path, output: Path) -> None:
    import torch

    tensors, heads = _load_everything(source), _config(source)["num_attention_heads"]
    for name in [name for name in tensors if ".q_proj." in name]:
        query, key, value = (tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv")
        tensors[name.replace("q_proj", "c_attn")] = torch.cat([_in_pairs(query, heads), _in_pairs(key, heads), value])
    torch.save(tensors, output / "lit-llama.pth")


def plain_gptj(source: Path, output: Path) -> None:
    from safetensors.torch import save_file

    tensors = _load_everything(source)
    for name in [name for name in tensors if ".qkv_proj." in name]:
        for part, weight in zip("qvk", tensors.pop(name).unflatten(0, (4, 3, -1)).unbind(1), strict=True):
            tensors[name.replace("qkv", part)] = weight.flatten(0, 1)
    save_file(tensors, output / "model.safetensors")


def plain_llmc(source: Path, output: Path) -> None:
    import numpy as np
    import torch
    from safetensors.torch import save_file

    context, vocab, layers, _, width, padded = np.fromfile(source / "model.bin", "<i4", 8)[2:].tolist()
    rest = torch.from_numpy(np.fromfile(source / "model.bin", "<i2", offset=1024)).view(torch.bfloat16)

    def take(*shape: int) -> Any:
        nonlocal rest
        taken, rest = rest[: np.prod(shape)], rest[np.prod(shape) :]
        return taken.view(shape)

    tensors = {"wte": take(padded, width)[:vocab], "wpe": take(context, width)}
    for n, factors in enumerate([(1,), (3, 1), (1, 1), (1,), (4, 1), (1, 4)]):
        shape = [factor * width for factor in factors]
        tensors |= {f"{i}.{n}.weight": weight.t().contiguous() for i, weight in enumerate(take(layers, *shape))}
        tensors |= {f"{i}.{n}.bias": bias for i, bias in enumerate(take(layers, shape[0]))}
    save_file(tensors | {"ln_f.weight": take(width), "ln_f.bias": take(width)}, output / "model.safetensors")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]), *sys.argv[4:])
