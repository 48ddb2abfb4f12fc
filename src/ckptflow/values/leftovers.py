"""Refuses adapter and quantised tensors that nothing explains, which would otherwise pass for plain weights."""

import re
from collections.abc import Mapping

from ckptflow.errors import InputError
from ckptflow.values.tensors import Tensor

_ADAPTER = re.compile(r"lora_[ABaEem]|\.adapter_|gating_factor|\.base_layer\.")
_QUANTISED = re.compile(
    r"\.(?:(?P<GPTQ>qweight|qzeros|g_idx|quant_weight)|(?P<bitsandbytes>SCB|absmax|quant_state)"
    r"|(?P<other>weight_scale\w*|weight_packed|\w+_proj_blocks))\b"
)
_SCHEMES = {"GPTQ": " by GPTQ or AWQ", "bitsandbytes": " by bitsandbytes"}


def refuse_derived_weights(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if _ADAPTER.search(name):
            raise InputError(
                f"{tensor.path}: {name} belongs to a LoRA or other adapter, whose settings this file does not hold; "
                "save the adapter with its own library and name that folder, or merge it first"
            )
        if (found := _QUANTISED.search(name)) or tensor.dtype.startswith("float8"):
            scheme = _SCHEMES.get(str(found and found.lastgroup), "")
            raise InputError(
                f"{tensor.path}: already quantised{scheme} ({name} is {tensor.dtype}), and no quantization_config "
                "accounts for that tensor; restore the model's own config.json, or convert the unquantised model"
            )
