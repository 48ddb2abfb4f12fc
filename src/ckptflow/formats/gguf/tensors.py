"""The names that llama.cpp usually gives each kind of part."""

from collections.abc import Collection

from ckptflow.bindings import Binding
from ckptflow.plan.layout import Layout, Row
from ckptflow.plan.ops import Shift, Squeeze, Stack
from ckptflow.spec import Spec, names

USUAL_ROWS = (
    Row("token_embd.weight", names.EMBEDDING),
    Row("position_embd.weight", names.POSITIONS),
    Row("blk.{i}.attn_norm.*", names.ATTENTION_NORM),
    Row("blk.{i}.attn_q.*", names.Q),
    Row("blk.{i}.attn_k.*", names.K),
    Row("blk.{i}.attn_v.*", names.V),
    Row("blk.{i}.attn_q_norm.weight", names.Q_NORM),
    Row("blk.{i}.attn_k_norm.weight", names.K_NORM),
    Row("blk.{i}.attn_sinks.weight", names.SINKS),
    Row("blk.{i}.attn_output.*", names.OUT),
    Row("blk.{i}.post_attention_norm.*", names.POST_ATTENTION_NORM),
    Row("blk.{i}.ffn_norm.*", names.MLP_NORM),
    Row("blk.{i}.ffn_gate.*", names.GATE),
    Row("blk.{i}.ffn_up.*", names.UP),
    Row("blk.{i}.ffn_down.*", names.DOWN),
    Row("blk.{i}.ffn_gate_inp.*", names.ROUTER),
    Row("blk.{i}.ffn_gate_exps.*", names.EXPERT_GATE),
    Row("blk.{i}.ffn_up_exps.*", names.EXPERT_UP),
    Row("blk.{i}.ffn_gate_up_exps.weight", Stack(names.EXPERT_GATE, names.EXPERT_UP)),
    Row("blk.{i}.ffn_down_exps.*", names.EXPERT_DOWN),
    Row("blk.{i}.exp_probs_b.*", names.ROUTER_CHOICE),
    Row("blk.{i}.ffn_gate_shexp.weight", names.SHARED_GATE),
    Row("blk.{i}.ffn_up_shexp.weight", names.SHARED_UP),
    Row("blk.{i}.ffn_down_shexp.weight", names.SHARED_DOWN),
    Row("blk.{i}.ffn_gate_inp_shexp.weight", names.SHARED_ROUTER),
    Row("blk.{i}.ffn_gate_inp_shexp.weight", Squeeze(names.SHARED_ROUTER)),  # as llama-quantize leaves it
    Row("blk.{i}.post_ffw_norm.*", names.POST_MLP_NORM),
    Row("output_norm.*", names.FINAL_NORM),
    Row("output.*", names.HEAD),
)


def _with_offset(row: Row, offset: float) -> Row:
    """llama.cpp's norms multiply by the stored weight alone."""
    is_norm = isinstance(row.holds, str) and row.holds.endswith("norm")
    return row._replace(holds=Shift(row.holds, offset)) if is_norm and offset else row


def layout(spec: Spec, binding: Binding) -> Layout:
    usual = (_with_offset(row, spec.norms.offset) for row in USUAL_ROWS)
    passed_over = [*binding.buffers, *(pattern.pattern for pattern, _ in binding.left_patterns(spec))]
    return Layout(spec, [*binding.rows(spec), *usual], "|".join(passed_over))


def notes_on_left(spec: Spec, binding: Binding, stored: Collection[str]) -> list[str]:
    """On the tensors of a file that `layout` passes over."""
    return [note for pattern, note in binding.left_patterns(spec) if note and any(map(pattern.fullmatch, stored))]
