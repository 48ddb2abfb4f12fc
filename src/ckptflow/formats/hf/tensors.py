"""The names that transformers usually gives each kind of part."""

from ckptflow.architectures import ARCHITECTURES
from ckptflow.plan.layout import Layout, Row
from ckptflow.plan.ops import Stack
from ckptflow.spec import Spec, names


def usual_rows(spec: Spec) -> list[Row]:
    mlp_norm = "pre_feedforward_layernorm" if spec.norms.after_attention else "post_attention_layernorm"
    return [
        Row("model.embed_tokens.weight", names.EMBEDDING),
        Row("model.layers.{i}.input_layernorm.*", names.ATTENTION_NORM),
        Row("model.layers.{i}.self_attn.q_proj.*", names.Q),
        Row("model.layers.{i}.self_attn.k_proj.*", names.K),
        Row("model.layers.{i}.self_attn.v_proj.*", names.V),
        Row("model.layers.{i}.self_attn.q_norm.weight", names.Q_NORM),
        Row("model.layers.{i}.self_attn.k_norm.weight", names.K_NORM),
        Row("model.layers.{i}.self_attn.sinks", names.SINKS),
        Row("model.layers.{i}.self_attn.o_proj.*", names.OUT),
        Row("model.layers.{i}.post_attention_layernorm.*", names.POST_ATTENTION_NORM),
        Row(f"model.layers.{{i}}.{mlp_norm}.*", names.MLP_NORM),
        Row("model.layers.{i}.mlp.gate_proj.*", names.GATE),
        Row("model.layers.{i}.mlp.up_proj.*", names.UP),
        Row("model.layers.{i}.mlp.down_proj.*", names.DOWN),
        Row("model.layers.{i}.mlp.gate.*", names.ROUTER),
        Row("model.layers.{i}.mlp.gate.e_score_correction_bias", names.ROUTER_CHOICE, "bias"),
        # Experts are saved apart, and fused in memory.
        Row("model.layers.{i}.mlp.experts.{e}.gate_proj.*", names.EXPERT_GATE),
        Row("model.layers.{i}.mlp.experts.{e}.up_proj.*", names.EXPERT_UP),
        Row("model.layers.{i}.mlp.experts.{e}.down_proj.*", names.EXPERT_DOWN),
        Row("model.layers.{i}.mlp.experts.gate_up_proj", Stack(names.EXPERT_GATE, names.EXPERT_UP)),
        Row("model.layers.{i}.mlp.experts.down_proj", names.EXPERT_DOWN),
        Row("model.layers.{i}.mlp.shared_expert_gate.weight", names.SHARED_ROUTER),
        Row("model.layers.{i}.post_feedforward_layernorm.*", names.POST_MLP_NORM),
        Row("model.norm.*", names.FINAL_NORM),
        Row("lm_head.*", names.HEAD),
    ]


def layout(spec: Spec, *first: Row) -> Layout:
    binding = ARCHITECTURES[spec.architecture].hf
    return Layout(spec, [*first, *binding.rows(spec), *usual_rows(spec)], "|".join(binding.buffers))
