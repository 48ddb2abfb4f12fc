"""Features that several formats lack. Each message starts with the field as transformers names it."""

from collections.abc import Iterator

from ckptflow.families import Gpt2, Hyper, Llama


def fixed(field: str, found: object, only: object) -> Iterator[str]:
    if found != only:
        yield f"{field} is {found}, but the format fixes it at {only}"


def fixed_activation(hyper: Hyper) -> Iterator[str]:
    if isinstance(hyper, Llama):
        return fixed("hidden_act", hyper.activation, "silu")
    return fixed("activation_function", hyper.activation, "gelu_new")


def standard_gpt2_attention(hyper: Gpt2) -> Iterator[str]:
    yield from fixed("scale_attn_weights", hyper.scale_attention, True)
    yield from fixed("scale_attn_by_inverse_layer_idx", hyper.scale_by_layer, False)


def rope_types(hyper: Llama, *held: str) -> Iterator[str]:
    if hyper.rope_type not in ("default", *held):
        yield f"rope_scaling is {hyper.rope_type}, which the format lacks"


def no_window(hyper: Llama) -> Iterator[str]:
    if hyper.is_windowed:
        yield (
            f"sliding_window is {hyper.window}, shorter than the context, and the format would ignore it "
            f"(`overrides: {{context: {hyper.window}}}` shortens the context, which is exact)"
        )


def plain_head_dim(hyper: Llama) -> Iterator[str]:
    if hyper.head_dim * hyper.heads != hyper.width:
        yield f"head_dim is {hyper.head_dim}, but the format fixes it at width / heads"


def original_llama_block(hyper: Llama) -> Iterator[str]:
    yield from fixed_activation(hyper)
    yield from no_window(hyper)
    yield from plain_head_dim(hyper)
    if hyper.has_bias:
        yield "attention_bias or mlp_bias is set, and the format has no biases"
    if hyper.qk_norm:
        yield "q_norm and k_norm have no place in the format"
