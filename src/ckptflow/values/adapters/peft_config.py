"""PEFT's `adapter_config.json`: what it says of the merge, and what it may not say."""

import re
from collections.abc import Mapping
from math import sqrt
from pathlib import Path
from typing import Any

import msgspec

from ckptflow.containers.sniff import refuse_placeholder
from ckptflow.containers.stored import Count
from ckptflow.errors import InputError
from ckptflow.records.documents import as_type, read_mapping

# These steer training, or choose the modules whose tensors are then in the file.
_WITHOUT_EFFECT = re.compile(
    r"task_type|peft_type|peft_version|auto_mapping|inference_mode|lora_dropout|bias|layers_pattern|init_lora_weights"
    r"|megatron_core|qalora_group_size|(eva|corda|astra|loftq|lora_ga|runtime)_config|target_modules_to_tie"
    r"|merge_weights|unsloth_\w+"
)
_HARMLESS_STARTS = ("gaussian", "eva", "orthogonal", "mica", "nora")
_STARTS_THAT_ALTER_THE_BASE = {
    "pissa": "PiSSA",
    "olora": "OLoRA",
    "corda": "CorDA",
    "loftq": "LoftQ",
    "lora_ga": "LoRA-GA",
    "astra": "Astra",
}
_VARIANTS = {
    "alora_invocation_tokens": "an activated LoRA acts on only some tokens",
    "layer_replication": "the adapter runs on layers that the base does not have",
    "use_qalora": "QA-LoRA pools its inputs",
    "use_bdlora": "BD-LoRA's matrices are block-diagonal",
    "arrow_config": "Arrow routes between several adapters",
    "kasa_config": "KaSA alters the base",
}


class PeftConfig(msgspec.Struct, frozen=True):
    """With PEFT's defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: Count = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, Count] = {}
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    fan_in_fan_out: bool = False
    ensure_weight_tying: bool = False
    target_modules: list[str] | str = []
    target_parameters: list[str] = []
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int | None = None
    modules_to_save: list[str] = []
    modules_to_tie: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    peft_version: str = "0"

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (sqrt(rank) if self.use_rslora else rank)


def _by_pattern(patterns: Mapping[str, float], module: str, default: float) -> float:
    return next((value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module)), default)


def _obstacle(fields: dict[str, Any]) -> str | None:
    if (kind := fields.get("peft_type")) != "LORA":
        return f"peft_type is {kind}, and only LORA can be merged"
    start = fields.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in _HARMLESS_STARTS:
        method = _STARTS_THAT_ALTER_THE_BASE.get(start.lower().partition("_niter")[0])
        reason = f"{method} alters the base" if method else "that is unknown, and may alter the base"
        return f"init_lora_weights is {start!r}: {reason} before training, so a plain merge would be wrong"
    for key, value in fields.items():
        if value and key not in PeftConfig.__struct_fields__ and not _WITHOUT_EFFECT.fullmatch(key):
            return f"{key} is set: {_VARIANTS.get(key, 'it is not known what that does to the merge')}"
    return None


def read_peft_config(path: Path) -> PeftConfig:
    refuse_placeholder(path)
    fields = {key: value for key, value in read_mapping(path).items() if value is not None}
    if obstacle := _obstacle(fields):
        raise InputError(f"{path}: {obstacle}; if PEFT can merge this adapter, convert the model that it saves")
    config = as_type(fields, PeftConfig, path)
    try:
        for pattern in (*config.rank_pattern, *config.alpha_pattern):
            re.compile(f"({pattern})")
    except re.error as error:
        raise InputError(f"{path}: the pattern {error.pattern!r} is invalid ({error}); correct it") from error
    return config
