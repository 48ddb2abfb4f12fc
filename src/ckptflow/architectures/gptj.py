"""GPT-J, with attention beside the MLP under one norm, and CodeGen, which only packs Q, V and K into one matrix."""

from ckptflow.architectures import gpt2
from ckptflow.architectures.declaration import Architecture
from ckptflow.bindings import Binding, Key, Require
from ckptflow.plan.layout import Row
from ckptflow.plan.ops import Interleave
from ckptflow.spec import Settings
from ckptflow.spec.names import ATTENTION_NORM, DOWN, EMBEDDING, FINAL_NORM, OUT, UP, K, Q, V

TRANSFORMERS_PARTS = 4  # fixed in its code, so that is what we always write


def packed_qkv(parts: int) -> Row:
    return Row("transformer.h.{i}.attn.qkv_proj.weight", Interleave(Q, V, K, groups=parts))


def _equal_parts(settings: Settings) -> str | None:
    if (heads := settings["attention.heads"]) % TRANSFORMERS_PARTS:
        return f"n_head is {heads}, and the format packs heads in {TRANSFORMERS_PARTS} equal parts"
    return None


GPTJ = Architecture(
    "gptj",
    family="gptj",
    lineage=("gptj",),
    settings=gpt2.BLOCK | {"parallel_residual": True, "norms.before_mlp": False, "head_bias": True},
    hf=Binding(
        "GPTJForCausalLM",
        *gpt2.KEYS,
        Key("rotary_dim", "rope.dim", default=64),
        defaults={"vocab_size": 50400, "n_positions": 2048, "n_embd": 4096, "n_layer": 28, "n_head": 16},
        tensors=lambda spec: [
            Row("transformer.wte.weight", EMBEDDING),
            Row("transformer.h.{i}.ln_1.*", ATTENTION_NORM),
            Row("transformer.h.{i}.attn.q_proj.weight", Q),
            Row("transformer.h.{i}.attn.k_proj.weight", K),
            Row("transformer.h.{i}.attn.v_proj.weight", V),
            Row("transformer.h.{i}.attn.out_proj.weight", OUT),
            Row("transformer.h.{i}.mlp.fc_in.*", UP),
            Row("transformer.h.{i}.mlp.fc_out.*", DOWN),
            Row("transformer.ln_f.*", FINAL_NORM),
        ],
        buffers=[gpt2.MASK_BUFFERS],
    ),
    gguf=None,
)

CODEGEN = GPTJ.variant(
    "codegen",
    ships_code=True,
    hf=Binding(
        "CodeGenForCausalLM", Require("parts", _equal_parts), tensors=lambda spec: [packed_qkv(TRANSFORMERS_PARTS)]
    ),
)
