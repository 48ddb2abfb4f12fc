"""Llama 4: attention within chunks, full layers without RoPE, and experts whose inputs are weighed."""

import msgspec

from ckptflow.architectures import experts
from ckptflow.architectures.decoder import ATTENTION_BIAS, DECODER
from ckptflow.bindings import Binding, Fixed, Key, Require, UnhandledError
from ckptflow.bindings.gguf_rope import RopeScaling
from ckptflow.bindings.keys import Config, KeyRow
from ckptflow.bindings.windows import HF_NOPE_LAYERS, GgufPeriod, LayerTypes, last_of_every
from ckptflow.plan.layout import Row
from ckptflow.plan.ops import Stack, Transpose
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Count
from ckptflow.spec import Settings, names
from ckptflow.spec.model import CHUNKED, FULL, LayerType
from ckptflow.spec.parts import Temperature

_CHUNK, _MAVERICK_EXPERTS = 8192, 128


class _TemperatureKeys(msgspec.Struct):
    attn_temperature_tuning: bool | int = True
    attn_scale: float = 0.1
    floor_scale: Count = _CHUNK


class HfTemperature(KeyRow):
    name, names = "attn_temperature_tuning", _TemperatureKeys.__struct_fields__
    carries = {"attention.temperature": "attn_temperature_tuning (with attn_scale and floor_scale)"}

    def read(self, config: Config, settings: Settings) -> None:
        keys = as_type(config, _TemperatureKeys, self.name)
        if keys.attn_temperature_tuning and keys.attn_scale:
            settings["attention.temperature"] = Temperature(keys.attn_scale, keys.floor_scale)

    def write(self, settings: Settings) -> Config:
        found = settings["attention.temperature"]
        return msgspec.structs.asdict(
            _TemperatureKeys(True, found.scale, found.length) if found else _TemperatureKeys(False)
        )


class GgufChunks(KeyRow):
    """llama.cpp fixes their length, whatever this key says. At 0 it runs another graph, which no Llama 4 has."""

    name, names = "attention.sliding_window", ("attention.sliding_window",)

    def read(self, config: Config, settings: Settings) -> None:
        if not config.get(self.name, _CHUNK):
            raise UnhandledError(f"{self.name} is 0, which is not handled")
        settings["attention.window"] = _CHUNK


def _others(layers: list[int] | tuple[int, ...], settings: Settings) -> tuple[int, ...]:
    return tuple(layer for layer in range(settings["layers"]) if layer not in layers)


def _step(dense_layers: tuple[int, ...], settings: Settings) -> int:
    return 1 + int(next(iter(_others(dense_layers, settings)), settings["layers"]))


def _layer_types(settings: Settings) -> tuple[LayerType, ...]:
    chunked = _others(settings["nope_layers"], settings) if settings["attention.window"] else ()
    return tuple(CHUNKED if layer in chunked else FULL for layer in range(settings["layers"]))


def _deep_enough(settings: Settings) -> str | None:
    if (layers := settings["layers"]) < 4:
        return f"num_hidden_layers is {layers}, and llama.cpp does not run without the fourth, which has no RoPE"
    return None


_EXPERTS_EVERY = Key(
    "interleave_moe_layer_step",
    "experts.dense_layers",
    kind=Count,
    read=lambda step, settings: _others(last_of_every(step, settings), settings),
    write=_step,
)

LLAMA4 = DECODER.variant(
    "llama4_text",
    family="llama4",
    wrappers={"llama4": {}},
    settings={
        "rope.interleaved": True,
        "routing.scores": "sigmoid",
        "routing.normalised": False,
        "routing.weighs_inputs": True,
        "experts.shared_width": lambda settings: settings["experts.width"],
        "layer_types": _layer_types,
    },
    hf=Binding(
        "Llama4ForCausalLM",
        Key("intermediate_size", "experts.width"),
        Key("intermediate_size_mlp", "mlp.width", default=16384),
        Key("num_local_experts", "experts.count", default=16),
        experts.HF_USED,
        _EXPERTS_EVERY,
        Key(
            "moe_layers",
            "experts.dense_layers",
            read=_others,
            write=lambda dense, settings: list(_others(dense, settings)),
        ),
        ATTENTION_BIAS,
        Key(
            "use_qk_norm",
            "attention.qk_norm",
            default=True,
            kind=bool,
            read=lambda is_on, settings: "without weights" if is_on else None,
            write=lambda norm, settings: norm is not None,
        ),
        *HF_NOPE_LAYERS,
        Key("attention_chunk_size", "attention.window"),
        LayerTypes(FULL, CHUNKED),
        HfTemperature(),
        defaults={
            "vocab_size": 202048,
            "hidden_size": 5120,
            "intermediate_size": 8192,
            "num_hidden_layers": 48,
            "num_attention_heads": 40,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 5e5,
            "num_experts_per_tok": 1,
            "attention_chunk_size": _CHUNK,
        },
        tensors=lambda spec: [
            Row("model.layers.{i}.feed_forward.gate_proj.weight", names.GATE),
            Row("model.layers.{i}.feed_forward.up_proj.weight", names.UP),
            Row("model.layers.{i}.feed_forward.down_proj.weight", names.DOWN),
            Row("model.layers.{i}.feed_forward.router.weight", names.ROUTER),
            Row(
                "model.layers.{i}.feed_forward.experts.gate_up_proj",
                Transpose(Stack(names.EXPERT_GATE, names.EXPERT_UP)),
            ),
            Row("model.layers.{i}.feed_forward.experts.down_proj", Transpose(names.EXPERT_DOWN)),
            *experts.shared_expert("feed_forward.shared_expert"),
        ],
        renames={r"\.feed_forward\.(?=experts\.\d)": ".mlp."},  # quantised checkpoints have the experts apart
    ),
    gguf=Binding(
        "llama4",
        *experts.GGUF_COUNTS,
        experts.GGUF_WIDTH,
        _EXPERTS_EVERY,
        RopeScaling(has_divisors=True),
        GgufChunks(),
        Require("depth", _deep_enough),
        GgufPeriod(4, CHUNKED),
        Fixed("nope_layers", lambda settings: last_of_every(4, settings)),
        Fixed("attention.temperature", Temperature(0.1, _CHUNK)),
        Fixed(
            "attention.qk_norm",
            lambda settings: None if settings["experts.count"] == _MAVERICK_EXPERTS else "without weights",
        ),
    ),
)
