"""What training leaves behind, made from a Hugging Face folder: `python -m benchmarks.training KIND SOURCE FOLDER`."""

import json
import os
import shutil
import sys
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard


def _tensors(hf: Path) -> dict[str, torch.Tensor]:
    return {k: v for path in sorted(hf.glob("*.safetensors")) for k, v in load_file(path).items()}


def _config(hf: Path, out: Path, **fields: object) -> None:
    out.mkdir(parents=True, exist_ok=True)
    config = json.loads((hf / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | fields))
    for path in hf.glob("tokenizer*"):
        shutil.copy(path, out)


def lora(hf: Path, out: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(hf.resolve())
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.01)
    model.save_pretrained(out)


def _dcp_rank(rank: int, hf: Path, out: Path) -> None:
    dist.init_process_group("gloo", init_method=f"file://{out.resolve()}/rendezvous", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    model = {k: DTensor.from_local(v.chunk(2)[rank].float(), mesh, [Shard(0)]) for k, v in _tensors(hf).items()}
    optim = {"state": {k: {"exp_avg": v, "exp_avg_sq": v} for k, v in model.items()}}
    checkpoint.save({"model": model, "optim": optim}, checkpoint_id=out)


def dcp(hf: Path, out: Path) -> None:
    """In float32 on two gloo ranks, with Adam's moments: 12 bytes for each parameter."""

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    _config(hf, out)
    torch.multiprocessing.spawn(_dcp_rank, (hf, out), nprocs=2)
    (out / "rendezvous").unlink(missing_ok=True)


def zero(hf: Path, out: Path) -> None:
    """Stage 3 on two ranks, as DeepSpeed lays it out, less Adam's moments, which neither side reads."""

    _config(hf, out)
    (step := out / "global_step1").mkdir()
    (out / "latest").write_text(step.name)
    tensors = _tensors(hf)
    states = {"module": {}, "buffer_names": [], "shared_params": {}, "ds_version": "0.20.4"}
    states["param_shapes"] = [{name: tensor.shape for name, tensor in tensors.items()}]
    for rank in range(2):
        flat = torch.cat([tensor.flatten().chunk(2)[rank] for tensor in tensors.values()]).float()
        optimizer = {"zero_stage": 3, "partition_count": 2, "fp32_flat_groups": [flat]}
        torch.save(states, step / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        torch.save({"optimizer_state_dict": optimizer}, step / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


def fp8(hf: Path, out: Path) -> None:
    """DeepSeek's form: e4m3 in tiles of 128 by 128."""

    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    _config(hf, out, quantization_config=settings)
    tensors = _tensors(hf)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tiles = tensors[name].float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scales = tiles.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = (tiles / scales).to(torch.float8_e4m3fn).reshape(tensors[name].shape)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(tensors, out / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    {"lora": lora, "dcp": dcp, "zero": zero, "fp8": fp8}[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
