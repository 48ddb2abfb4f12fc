"""`model_config.yaml`. LitGPT has one class for every architecture, so these keys are the format's own."""

from typing import Any

import msgspec

from ckptflow.bindings import Binding, Key, UnhandledError
from ckptflow.bindings.keys import Config, KeyRow
from ckptflow.plan.ops import round_up
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Count, Real
from ckptflow.spec import Settings
from ckptflow.spec.model import FULL, SLIDING
from ckptflow.spec.rope import Linear, Llama3

INERT = ("name", "hf_config", "gelu_approximate")


class _Switch(KeyRow):
    """A field that we handle at one value only. It is written if that is not LitGPT's default."""

    def __init__(self, name: str, value: Any, default: Any) -> None:
        self.name, self.names, self._value, self._default = name, (name,), value, default

    def read(self, config: Config, settings: Settings) -> None:
        if (found := config.get(self.name, self._default)) != self._value:
            raise UnhandledError(f"{self.name} is {found}, so this is not an architecture of the llama family")

    def write(self, settings: Settings) -> Config:
        return {} if self._value == self._default else {self.name: self._value}


class _Sizes(msgspec.Struct):
    vocab_size: Count = 50254
    padding_multiple: Count = 512
    padded_vocab_size: Count | None = None


class _Vocabulary(KeyRow):
    """What transformers calls the vocabulary is LitGPT's padded one."""

    name, names = "vocab_size", _Sizes.__struct_fields__

    def read(self, config: Config, settings: Settings) -> None:
        sizes = as_type(config, _Sizes, self.name)
        settings["vocab"] = sizes.padded_vocab_size or round_up(sizes.vocab_size, sizes.padding_multiple)

    def write(self, settings: Settings) -> Config:
        return msgspec.structs.asdict(_Sizes(settings["vocab"], padded_vocab_size=settings["vocab"]))


class _Adjustments(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    factor: Real
    low_freq_factor: Real | None = None
    high_freq_factor: Real | None = None
    original_max_seq_len: Count | None = None


class _RopeKeys(msgspec.Struct):
    rope_condense_ratio: Count = 1
    rope_adjustments: _Adjustments | None = None


class _RopeScaling(KeyRow):
    name, names = "rope_adjustments", _RopeKeys.__struct_fields__

    def read(self, config: Config, settings: Settings) -> None:
        keys = as_type(config, _RopeKeys, self.name)
        factor, low, high, original = msgspec.structs.astuple(keys.rope_adjustments or _Adjustments(1.0))
        if low and high and original and low < high and keys.rope_condense_ratio == 1:
            settings["rope.scaling"] = Llama3(factor, low, high, original)
        elif low or high:
            raise UnhandledError("rope_adjustments is neither linear nor a whole llama3 scaling")
        elif keys.rope_adjustments or keys.rope_condense_ratio != 1:
            settings["rope.scaling"] = Linear(factor * keys.rope_condense_ratio)

    def write(self, settings: Settings) -> Config:
        scaling = settings["rope.scaling"]  # LitGPT's yarn is not that of the other formats
        adjustments = _Adjustments(*msgspec.structs.astuple(scaling)) if isinstance(scaling, Linear | Llama3) else None
        return dict(msgspec.to_builtins(_RopeKeys(rope_adjustments=adjustments)))


def _sliding_flags(types: tuple[str, ...], settings: Settings) -> list[int] | None:
    return [int(kind == SLIDING) for kind in types] if SLIDING in types and settings["attention.window"] else None


def _layer_types(flags: list[int], settings: Settings) -> tuple[str, ...]:
    return tuple(SLIDING if flag and settings["attention.window"] else FULL for flag in flags[: settings["layers"]])


KEYS = Binding(
    "litgpt",
    _Switch("norm_class_name", "RMSNorm", "LayerNorm"),
    _Switch("mlp_class_name", "LLaMAMLP", "GptNeoxMLP"),
    _Switch("parallel_residual", False, True),
    _Switch("rotary_percentage", 1.0, 0.25),
    _Switch("norm_qk_type", "default", "default"),
    _Switch("norm_1", True, True),
    _Switch("norm_2", True, True),
    _Switch("routed_scaling_factor", 1.0, 1.0),
    _Vocabulary(),
    Key("block_size", "context", default=4096),
    Key("n_layer", "layers", default=16),
    Key("n_embd", "width", default=4096),
    Key("n_head", "attention.heads", default=32),
    Key("head_size", "attention.head_dim"),
    Key("n_query_groups", "attention.kv_heads"),
    Key("intermediate_size", "mlp.width"),
    Key("norm_eps", "norms.eps", default=1e-5),
    Key(
        "norm_qk",
        "attention.qk_norm",
        kind=bool,
        read=lambda is_on, settings: "per head" if is_on else None,
        write=lambda kind, settings: bool(kind),
    ),
    Key("bias", "attention.out_bias", "mlp.bias", default=True),
    Key("attn_bias", "attention.qkv_bias", default=False, read=lambda is_on, settings: is_on or settings["mlp.bias"]),
    Key("sliding_window_size", "attention.window"),
    Key("sliding_window_indices", "layer_types", kind=list[int], read=_layer_types, write=_sliding_flags),
    Key("rope_base", "rope.theta", write=lambda theta, settings: int(theta) if theta % 1 == 0 else theta),
    _RopeScaling(),
)
