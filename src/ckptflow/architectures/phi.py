"""Phi-3 and Phi-4: Q, K and V in one matrix, gate and up in another, and longrope."""

from math import isclose, log, sqrt

import msgspec
from msgspec import field

from ckptflow.architectures.decoder import DECODER, PLAIN_HEAD_DIM, WHOLE_HEADS_TURNED
from ckptflow.architectures.gpt2 import fused_qkv
from ckptflow.bindings import Binding, Ignored, Key, UnhandledError
from ckptflow.bindings.hf_rope import ORIGINAL, SHARE, Rope, kind_of, read_rope
from ckptflow.bindings.keys import Config, KeyRow
from ckptflow.plan.layout import Row
from ckptflow.plan.ops import Stack
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Count, Real
from ckptflow.spec import Settings, Spec
from ckptflow.spec.names import GATE, UP, K, Q, V
from ckptflow.spec.rope import LongRope

HF_GATE_UP = Row("model.layers.{i}.mlp.gate_up_proj.weight", Stack(GATE, UP))
GGUF_GATE_UP = Row("blk.{i}.ffn_up.weight", Stack(GATE, UP))


def _usual_amplitude(factor: float, original: int) -> float:
    return sqrt(1 + log(factor) / log(original)) if factor > 1 and original > 1 else 1.0


class HfLongRope(Rope):
    """The class takes no other scaling, and reads longrope's earlier names as that."""

    def read(self, config: Config, settings: Settings) -> None:
        given = self.parameters(config)
        read_rope(given | {"rope_type": "default"}, settings, "rope", is_partial=True)
        if (kind := kind_of(given)) in ("longrope", "su", "yarn"):
            original: int = as_type(given.get(ORIGINAL), Count, ORIGINAL)
            factor: float = as_type(given.get("factor", settings["context"] / original), Real, "factor")
            fields = {"attention_factor": _usual_amplitude(factor, original)} | given
            settings["rope.scaling"] = as_type(
                fields | {"rope_type": "longrope", "factor": 1}, LongRope, "rope_scaling"
            )
        elif kind != "default":
            raise UnhandledError(f"rope_scaling is of type {kind!r:.80}, which the class does not take")

    def write(self, settings: Settings) -> Config:
        config, scaling = super().write(settings), settings["rope.scaling"]
        if not isinstance(scaling, LongRope):
            return config | {"rope_scaling": None, ORIGINAL: settings["context"]}
        original = scaling.original_max_position_embeddings
        fields = {
            "type": "longrope",
            "short_factor": list(scaling.short_factor),
            "long_factor": list(scaling.long_factor),
        }
        is_usual = isclose(
            scaling.attention_factor, _usual_amplitude(settings["context"] / original, original), rel_tol=1e-7
        )
        amplitude = {} if is_usual else {"attention_factor": scaling.attention_factor}
        return config | {"rope_scaling": fields | amplitude, ORIGINAL: original}


class _GgufKeys(msgspec.Struct, omit_defaults=True):
    original: Count | None = field(name="rope.scaling.original_context_length", default=None)
    short: tuple[Real, ...] = field(name="rope_factors_short.weight", default=())
    long: tuple[Real, ...] = field(name="rope_factors_long.weight", default=())
    amplitude: Real | None = field(name="rope.scaling.attn_factor", default=None)


class GgufLongRope(KeyRow):
    name, names = "rope.scaling", _GgufKeys.__struct_encode_fields__

    def read(self, config: Config, settings: Settings) -> None:
        keys, ones = as_type(config, _GgufKeys, self.name), (1.0,) * (settings["rope.dim"] // 2)
        if keys.short or keys.long or keys.amplitude not in (None, 1):
            original = keys.original or settings["context"]
            settings["rope.scaling"] = LongRope(
                1.0, original, keys.short or ones, keys.long or ones, keys.amplitude or 1.0
            )

    def write(self, settings: Settings) -> Config:
        match settings["rope.scaling"]:
            case LongRope(_, original, short, long, amplitude):
                return dict(msgspec.to_builtins(_GgufKeys(original, short, long, amplitude)))
        return dict(msgspec.to_builtins(_GgufKeys(settings["context"])))


def _notes(spec: Spec) -> list[str]:
    if not isinstance(scaling := spec.rope.scaling, LongRope) or scaling.short_factor == scaling.long_factor:
        return []
    original = scaling.original_max_position_embeddings
    return [
        "llama.cpp chooses between longrope's short and long factors by the context that it allocates, and "
        f"transformers by the length of the text; for a text of up to {original} tokens, run it with `-c {original}`"
    ]


PHI3 = DECODER.variant(
    "phi3",
    ships_code=True,
    hf=Binding(
        "Phi3ForCausalLM",
        HfLongRope(share=SHARE),
        Key("sliding_window", "attention.window"),
        defaults={
            "vocab_size": 32064,
            "hidden_size": 3072,
            "intermediate_size": 8192,
            "max_position_embeddings": 4096,
            ORIGINAL: 4096,
            "rms_norm_eps": 1e-5,
        },
        tensors=lambda spec: [Row("model.layers.{i}.self_attn.qkv_proj.weight", Stack(Q, K, V)), HF_GATE_UP],
    ),
    gguf=Binding(
        "phi3",
        GgufLongRope(),
        Ignored("attention.sliding_window", 0),  # llama.cpp reads it, and then turns the window off
        PLAIN_HEAD_DIM,
        without=[WHOLE_HEADS_TURNED.name],
        tensors=lambda spec: [*fused_qkv(spec), GGUF_GATE_UP],
        notes=_notes,
    ),
)
