"""The rows for tensors that mlx-lm rearranges when it converts a model."""

from ckptflow.plan.layout import Row
from ckptflow.plan.ops import Op, Shift, Stack, TransposeHeads, Unflatten
from ckptflow.plan.view import Shape, View, alternate, reshape, stack, take_rows, transpose
from ckptflow.plan.walk import Walk, span
from ckptflow.spec import Spec, names

STACKED_EXPERTS = (
    Row("model.layers.{i}.mlp.switch_mlp.gate_proj.*", names.EXPERT_GATE),
    Row("model.layers.{i}.mlp.switch_mlp.up_proj.*", names.EXPERT_UP),
    Row("model.layers.{i}.mlp.switch_mlp.down_proj.*", names.EXPERT_DOWN),
)


class ChannelsLast(Op):
    """A kernel of [channels, taps] as MLX's convolution holds it: [channels, taps, 1]."""

    def forward(self, *views: View) -> View:
        channels, taps = views[0].shape
        columns = [transpose(take_rows(transpose(views[0]), span(tap, 1))) for tap in range(taps)]
        return reshape(alternate(columns), (channels, taps, 1))

    def backward(self, view: View, *shapes: Shape) -> list[View]:
        channels, taps = shapes[0]
        column = reshape(view, (channels * taps, 1))
        return [transpose(stack([transpose(take_rows(column, Walk(tap, ((channels, taps),)))) for tap in range(taps)]))]


def gpt2_linear_layers(spec: Spec) -> list[Row]:
    return [
        Row("model.h.{i}.attn.c_attn.*", Stack(names.Q, names.K, names.V)),
        Row("model.h.{i}.attn.c_proj.*", names.OUT),
        Row("model.h.{i}.mlp.c_fc.*", names.UP),
        Row("model.h.{i}.mlp.c_proj.*", names.DOWN),
    ]


def qwen_hybrid(spec: Spec) -> list[Row]:
    """Its norms are MLX's plain ones, so their weights have the 1 added."""
    norms = {
        "layers.{i}.input_layernorm": names.ATTENTION_NORM,
        "layers.{i}.post_attention_layernorm": names.MLP_NORM,
        "layers.{i}.self_attn.q_norm": names.Q_NORM,
        "layers.{i}.self_attn.k_norm": names.K_NORM,
        "norm": names.FINAL_NORM,
    }
    kernels = Stack(names.LINEAR_QK_KERNEL, names.LINEAR_V_KERNEL)
    return [
        *(Row(f"model.{name}.*", Shift(norm, spec.norms.offset)) for name, norm in norms.items()),
        Row("model.layers.{i}.linear_attn.conv1d.weight", ChannelsLast(kernels)),
    ]


def latent_heads(spec: Spec) -> list[Row]:
    heads = spec.attention.heads
    keys = Unflatten(TransposeHeads(names.K_UP, heads), -1, spec.latent.kv_rank)
    return [
        Row("model.layers.{i}.self_attn.embed_q.weight", keys),
        Row("model.layers.{i}.self_attn.unembed_out.weight", Unflatten(names.V_UP, heads, -1)),
    ]


def short_convolution(spec: Spec) -> list[Row]:
    return [Row("model.layers.{i}.conv.conv.weight", ChannelsLast(names.CONV_KERNEL))]
