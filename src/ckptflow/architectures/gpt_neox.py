"""GPT-NeoX and Pythia: Q, K and V fused head by head, partial RoPE, and usually attention beside the MLP."""

from ckptflow.architectures import gpt2
from ckptflow.architectures.decoder import ATTENTION_BIAS, DECODER, UNTIED, WHOLE_HEADS_TURNED
from ckptflow.bindings import Binding, Key, Left, implied
from ckptflow.bindings.hf_rope import SHARE, Rope
from ckptflow.bindings.keys import Config
from ckptflow.plan.layout import Row
from ckptflow.plan.ops import Interleave
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Count
from ckptflow.spec import Settings
from ckptflow.spec.names import ATTENTION_NORM, DOWN, EMBEDDING, FINAL_NORM, HEAD, MLP_NORM, OUT, UP, K, Q, V


class PartialRope(Rope):
    """transformers takes its share of a leftover `head_dim`, although attention ignores that key."""

    def __init__(self) -> None:
        super().__init__("rotary_emb_base", share="rotary_pct")
        self.names += ("head_dim",)

    def read(self, config: Config, settings: Settings) -> None:
        super().read(config, settings)
        if config.get("head_dim"):
            share = float(self.parameters(config).get(SHARE, 1.0))
            settings["rope.dim"] = int(share * as_type(config["head_dim"], Count, "head_dim"))


GPT_NEOX = DECODER.variant(
    "gpt_neox",
    family="gpt_neox",
    settings=gpt2.BLOCK | {"mlp.activation": "gelu", "attention.qkv_bias": True, "attention.out_bias": True},
    hf=Binding(
        "GPTNeoXForCausalLM",
        Key("layer_norm_eps", "norms.eps", default=1e-5),
        Key("use_parallel_residual", "parallel_residual", default=True),
        ATTENTION_BIAS,
        PartialRope(),
        without=["num_key_value_heads", "head_dim", "rms_norm_eps"],
        defaults={
            "vocab_size": 50432,
            "hidden_size": 6144,
            "intermediate_size": 24576,
            "num_hidden_layers": 44,
            "num_attention_heads": 64,
            "rotary_pct": 0.25,
        },
        tensors=lambda spec: [
            Row("gpt_neox.embed_in.weight", EMBEDDING),
            Row("gpt_neox.layers.{i}.input_layernorm.*", ATTENTION_NORM),
            Row("gpt_neox.layers.{i}.attention.query_key_value.*", Interleave(Q, K, V, groups=spec.attention.heads)),
            Row("gpt_neox.layers.{i}.attention.dense.*", OUT),
            Row("gpt_neox.layers.{i}.post_attention_layernorm.*", MLP_NORM),
            Row("gpt_neox.layers.{i}.mlp.dense_h_to_4h.*", UP),
            Row("gpt_neox.layers.{i}.mlp.dense_4h_to_h.*", DOWN),
            Row("gpt_neox.final_layer_norm.*", FINAL_NORM),
            Row("embed_out.weight", HEAD),
        ],
        renames={r"^(?=embed_in\.|layers\.|final_layer_norm\.)": "gpt_neox.", r"^lm_head\.": "embed_out."},
        left=[Left(r".*\.attention\.(masked_)?bias")],
    ),
    gguf=Binding(
        "gptneox",
        Key("attention.layer_norm_epsilon", "norms.eps"),
        Key("use_parallel_residual", "parallel_residual"),
        # llama.cpp has one approximation for both forms of GELU. It ignores this key, which is for the way back.
        Key("hidden_activation", "mlp.activation", write=lambda name, settings: name if name == "gelu_new" else None),
        UNTIED,
        without=["attention.layer_norm_rms_epsilon", implied("output.weight"), WHOLE_HEADS_TURNED.name],
        tensors=gpt2.fused_qkv,
    ),
)
