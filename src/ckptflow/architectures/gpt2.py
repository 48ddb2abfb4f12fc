"""GPT-2: learned positions, layer norms, and a bias on everything but the head."""

from ckptflow.architectures.declaration import Architecture
from ckptflow.architectures.decoder import GGUF_EVERY_MODEL, HF_EVERY_MODEL, activation
from ckptflow.bindings import Binding, Key, Only
from ckptflow.plan.layout import Row
from ckptflow.plan.ops import Stack, Transpose
from ckptflow.spec import Spec
from ckptflow.spec.names import ATTENTION_NORM, DOWN, EMBEDDING, FINAL_NORM, MLP_NORM, OUT, POSITIONS, UP, K, Q, V

# What GPT-J and CodeGen took over.
BLOCK = {"norms.kind": "layer", "mlp.gated": False, "mlp.bias": True, "mlp.activation": "gelu_new"}
KEYS = (
    *HF_EVERY_MODEL,
    Key("n_ctx", "context"),  # llama.cpp's converter looks for it
    Key("n_positions", "context", aliases=("max_position_embeddings",)),
    Key("n_embd", "width", aliases=("hidden_size",)),
    Key("n_layer", "layers", aliases=("num_hidden_layers",)),
    Key("n_head", "attention.heads", aliases=("num_attention_heads",)),
    Key("n_inner", "mlp.width", write=lambda width, settings: None if width == 4 * settings["width"] else width),
    Key("layer_norm_epsilon", "norms.eps", default=1e-5),
    activation("activation_function"),
)
MASK_BUFFERS = r"h\.\d+\.attn\.(bias|masked_bias|causal_mask|embed_positions)"


def fused_qkv(spec: Spec) -> list[Row]:
    """As llama.cpp has it."""
    return [Row("blk.{i}.attn_qkv.*", Stack(Q, K, V))]


GPT2 = Architecture(
    "gpt2",
    family="gpt2",
    lineage=("gpt2",),
    settings=BLOCK | {"positions": "learned", "attention.qkv_bias": True, "attention.out_bias": True},
    hf=Binding(
        "GPT2LMHeadModel",
        *KEYS,
        Key(
            "scale_attn_weights",
            "attention.scale",
            kind=bool,
            read=lambda is_on, settings: settings["attention.scale"] if is_on else 1.0,
            write=lambda scale, settings: scale != 1,
        ),
        Key("scale_attn_by_inverse_layer_idx", "attention.scale_by_layer"),
        Only("add_cross_attention", False),
        Only("pruned_heads", {}),
        defaults={
            "vocab_size": 50257,
            "n_positions": 1024,
            "n_embd": 768,
            "n_layer": 12,
            "n_head": 12,
            "tie_word_embeddings": True,
        },
        tensors=lambda spec: [
            Row("transformer.wte.weight", EMBEDDING),
            Row("transformer.wpe.weight", POSITIONS),
            Row("transformer.h.{i}.ln_1.*", ATTENTION_NORM),
            Row("transformer.h.{i}.attn.c_attn.*", Transpose(Stack(Q, K, V))),
            Row("transformer.h.{i}.attn.c_proj.*", Transpose(OUT)),
            Row("transformer.h.{i}.ln_2.*", MLP_NORM),
            Row("transformer.h.{i}.mlp.c_fc.*", Transpose(UP)),
            Row("transformer.h.{i}.mlp.c_proj.*", Transpose(DOWN)),
            Row("transformer.ln_f.*", FINAL_NORM),
        ],
        buffers=[MASK_BUFFERS],
    ),
    gguf=Binding("gpt2", *GGUF_EVERY_MODEL, Key("attention.layer_norm_epsilon", "norms.eps"), tensors=fused_qkv),
)
