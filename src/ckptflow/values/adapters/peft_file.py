"""The tensors of a PEFT adapter, sorted by what they are for."""

import re
from collections import defaultdict
from pathlib import Path

from ckptflow.containers.dtypes import FLOATS
from ckptflow.containers.registry import read_state_dict
from ckptflow.containers.state_dict import unwrapped
from ckptflow.containers.stored import Stored
from ckptflow.errors import InputError
from ckptflow.values.adapters.peft_config import PeftConfig
from ckptflow.values.listings import PEFT_CONFIG

_KEY = re.compile(
    r"(?P<module>.+)\.(?:lora_(?P<role>[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector)(?:\.weight)?"
    r"|(?P<tokens>token_adapter\.trainable_tokens_delta))"
)
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)")


def ends_with_any(name: str, tails: list[str]) -> bool:
    return any(f".{name}".endswith(f".{tail}") for tail in tails)


class PeftFile:
    def __init__(self, path: Path, config: PeftConfig) -> None:
        self.path, self.config = path, config
        self.loras: dict[str, dict[str, Stored]] = defaultdict(dict)  # by module and role
        self.tokens: dict[str, Stored] = {}  # by module
        self.followers: dict[str, str] = {}  # a head -> the embedding whose trained tokens it shares
        self.saved: dict[str, Stored] = {}  # whole tensors, which replace the base's
        for key, tensor in read_state_dict(path).items():
            name = unwrapped(key).removeprefix("base_model.model.")
            if not (match := _KEY.fullmatch(name)):
                if ".original_module." not in name:
                    self.saved[_WRAPPERS.sub("", name)] = tensor
            elif tensor.dtype not in (*FLOATS, "float64") or not all(tensor.shape):
                raise self.damaged(f"{key} is {tensor.dtype} {list(tensor.shape)}")
            elif match["tokens"]:
                self.tokens[match["module"].removesuffix(".base_layer")] = tensor
            else:
                self.loras[match["module"]][match["role"]] = tensor
        if not self.loras:
            raise self.damaged("it holds no LoRA matrices")

    def damaged(self, cause: str) -> InputError:
        return InputError(f"{self.path}: {cause}; save the adapter again, with its weights gathered from every rank")

    def token_ids(self, module: str) -> list[int]:
        ids = self.config.trainable_token_indices
        return ids if isinstance(ids, list) else next((v for k, v in ids.items() if ends_with_any(module, [k])), [])

    def matrices(self, module: str, roles: dict[str, Stored]) -> tuple[Stored, Stored]:
        a, b = (roles.get(f"{side}.weight") or roles.get(f"embedding_{side}") for side in "AB")
        if a and len(a.shape) > 2:
            raise InputError(
                f"{self.path}: {module} is a convolution, and only matrices can be merged; merge it in PEFT"
            )
        if not a or not b or len(b.shape) != 2 or a.shape[:-1] != b.shape[1:]:
            raise self.damaged(f"{module} has no pair of matrices A and B")
        if ("magnitude_vector" in roles, "B.bias" in roles) != (self.config.use_dora, self.config.lora_bias):
            raise self.damaged(f"the tensors of {module} disagree with use_dora or lora_bias in {PEFT_CONFIG}")
        return a, b

    def parameter(self, module: str) -> str | None:
        """Keys omit the name of a targeted parameter. Each further one of a module wraps the one before it."""
        owner, depth = module.replace(".base_layer", ""), module.count(".base_layer")
        names = (f"{owner}.{parameter}" for parameter in ("gate_up_proj", "down_proj", "weight"))
        targets = [name for name in names if ends_with_any(name, self.config.target_parameters)]
        if owner.endswith(".experts") or depth:
            targets = [name for name in targets if not name.endswith(".weight")]
            if depth >= len(targets):
                raise self.damaged(f"{module} is not among the target_parameters in {PEFT_CONFIG}")
            return targets[-1 - depth]
        return next((name for name in targets if name.endswith(".weight")), None)
