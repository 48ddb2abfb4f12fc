"""The architectures that have been held against mlx-lm, each with what its model file there does differently."""

from collections.abc import Iterator

from ckptflow.bindings import Binding, Fixed, Key, Require
from ckptflow.bindings.windows import full_every
from ckptflow.formats.mlx.model_file import ModelFile
from ckptflow.plan.layout import Row
from ckptflow.plan.ops import Stack
from ckptflow.records.settings import Count
from ckptflow.spec import Settings, Spec
from ckptflow.spec.model import LayerType
from ckptflow.spec.names import DOWN, OUT, UP, K, Q, V

_WINDOW = ("sliding_window", "layer_types")
_UNSCALED_ROPE = Fixed("rope.scaling", None)
_GRANITE_EIGHT_BITS = r"self_attn\.o_proj|(switch_)?mlp\.down_proj|lm_head"


def _period(name: str) -> Key:
    """mlx-lm looks at the first full layer's cache, so the period cannot be longer than the model."""

    def period(types: tuple[LayerType, ...], settings: Settings) -> int:
        return next((n for n in range(1, len(types)) if full_every(n, settings) == types), len(types))

    return Key(name, "layer_types", kind=Count, read=full_every, write=period)


def _gpt2_linear_layers(spec: Spec) -> list[Row]:
    return [
        Row("model.h.{i}.attn.c_attn.*", Stack(Q, K, V)),
        Row("model.h.{i}.attn.c_proj.*", OUT),
        Row("model.h.{i}.mlp.c_fc.*", UP),
        Row("model.h.{i}.mlp.c_proj.*", DOWN),
    ]


def _either_gelu(settings: Settings) -> str | None:
    if (activation := settings["mlp.activation"]) not in ("gelu", "gelu_new"):
        return f"hidden_act is {activation}, but the format fixes it at GELU"
    return None


def _note_on_gelu(spec: Spec) -> Iterator[str]:
    if spec.mlp.activation == "gelu":
        yield "mlx-lm computes this model's GELU by the tanh approximation, which is off by up to 0.0005"


def _note_on_embedding_scale(spec: Spec) -> Iterator[str]:
    if not spec.embedding_scale.is_integer():
        yield "mlx-lm rounds the embedding's scale to bfloat16 in every dtype, as transformers does in bfloat16"


MODEL_FILES = {
    "llama": ModelFile(Binding("llama")),
    "mistral": ModelFile(Binding("mistral", without=_WINDOW)),
    "qwen2": ModelFile(Binding("qwen2", without=[*_WINDOW, "head_dim"])),
    "qwen3": ModelFile(Binding("qwen3", without=[*_WINDOW, "attention_bias"])),
    "olmo2": ModelFile(Binding("olmo2")),
    "granite": ModelFile(Binding("granite", without=["head_dim"]), eight_bits=_GRANITE_EIGHT_BITS),
    "granitemoe": ModelFile(
        Binding("granitemoe", without=["head_dim"]),
        renames={r"\.mlp\.": ".block_sparse_moe."},
        eight_bits=rf"{_GRANITE_EIGHT_BITS}|router\.layer",
    ),
    "gemma3_text": ModelFile(
        Binding(
            "gemma3_text",
            _period("sliding_window_pattern"),
            Fixed("local_rope.scaling", None),
            without=["layer_types", "attention_bias", "final_logit_softcapping"],
            notes=_note_on_embedding_scale,
        )
    ),
    "gpt2": ModelFile(
        Binding(
            "gpt2",
            Fixed("tied", True),
            without=["n_inner", "scale_attn_weights", "scale_attn_by_inverse_layer_idx"],
            tensors=_gpt2_linear_layers,
        ),
        renames={r"^transformer\.": "model."},
    ),
    "gpt_neox": ModelFile(
        Binding(
            "gpt_neox",
            Key("hidden_act", "mlp.activation"),  # ignored there, but it is needed for the way back
            Require("activation", _either_gelu),
            _UNSCALED_ROPE,
            without=["intermediate_size", "attention_bias", "tie_word_embeddings"],
            notes=_note_on_gelu,
        ),
        renames={r"^gpt_neox\.layers\.": "model.h.", r"^gpt_neox\.|^(?=embed_out)": "model."},
    ),
    "gptj": ModelFile(
        Binding("gptj", without=["n_inner", "tie_word_embeddings"]), renames={r"^transformer\.": "model."}
    ),
}
MODEL_FILES["codegen"] = MODEL_FILES["gptj"]
