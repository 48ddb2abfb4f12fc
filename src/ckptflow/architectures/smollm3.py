"""SmolLM3: a LLaMA in which every fourth layer has no RoPE."""

from ckptflow.architectures.decoder import WIDTH_OF_WHOLE_HEADS
from ckptflow.architectures.llama import LLAMA
from ckptflow.bindings import Binding, Fixed, Key, implied
from ckptflow.bindings.gguf_rope import RopeScaling
from ckptflow.bindings.windows import HF_NOPE_LAYERS, LayerTypes, last_of_every
from ckptflow.spec import Settings
from ckptflow.spec.model import FULL, SLIDING, LayerType


def _layer_types(uses_window: bool, settings: Settings) -> tuple[LayerType, ...]:
    sliding = settings["nope_layers"] if uses_window and settings["attention.window"] else ()
    return tuple(SLIDING if layer in sliding else FULL for layer in range(settings["layers"]))


SMOLLM3 = LLAMA.variant(
    "smollm3",
    hf=Binding(
        "SmolLM3ForCausalLM",
        *HF_NOPE_LAYERS,
        Key("sliding_window", "attention.window"),
        Key(
            "use_sliding_window",
            "layer_types",
            default=False,
            kind=bool,
            read=_layer_types,
            write=lambda types, settings: SLIDING in types,
        ),
        LayerTypes(),
        without=[WIDTH_OF_WHOLE_HEADS.name],
        defaults={
            "vocab_size": 128256,
            "hidden_size": 2048,
            "num_hidden_layers": 36,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
        },
    ),
    gguf=Binding(
        "smollm3",
        Fixed("nope_layers", lambda settings: last_of_every(4, settings)),
        RopeScaling(),
        without=[implied("blk.0.attn_output.bias"), implied("blk.0.ffn_up.bias")],
    ),
)
