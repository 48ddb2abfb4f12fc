"""LFM2: a short convolution in most layers, and attention in the others."""

import msgspec

from ckptflow.architectures.decoder import DECODER, PLAIN_HEAD_DIM
from ckptflow.bindings import Binding, Key, Require, UnhandledError
from ckptflow.bindings.keys import Config, KeyRow
from ckptflow.bindings.windows import LayerTypes, needs_layers_of
from ckptflow.plan.layout import Row
from ckptflow.plan.ops import Unflatten, round_up
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Count, Real
from ckptflow.spec import Settings, names
from ckptflow.spec.model import CONV, FULL
from ckptflow.spec.parts import Size


class _WidthKeys(msgspec.Struct):
    intermediate_size: Count = 12288
    block_ff_dim: Count | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Real | None = 1.0
    block_multiple_of: Count = 256


class MlpWidth(KeyRow):
    name, names = "intermediate_size", _WidthKeys.__struct_fields__

    def read(self, config: Config, settings: Settings) -> None:
        keys = as_type(config, _WidthKeys, self.name)
        width = keys.block_ff_dim or keys.intermediate_size
        if keys.block_auto_adjust_ff_dim:
            width = 2 * width // 3
            if keys.block_ffn_dim_multiplier:
                width = round_up(int(keys.block_ffn_dim_multiplier * width), keys.block_multiple_of)
        settings["mlp.width"] = width

    def write(self, settings: Settings) -> Config:
        return msgspec.structs.asdict(_WidthKeys(settings["mlp.width"], settings["mlp.width"], False))


class GgufKvHeads(KeyRow):
    """A number for each layer, which is 0 where it has the convolution."""

    name, names = "attention.head_count_kv", ("attention.head_count_kv",)

    def read(self, config: Config, settings: Settings) -> None:
        counts = as_type(config.get(self.name), list[Size], self.name)
        if len(used := set(counts) - {0}) > 1:
            raise UnhandledError(f"{self.name} differs between the attention layers, which is not handled")
        settings["layer_types"] = tuple(FULL if count else CONV for count in counts)
        settings["attention.kv_heads"] = used.pop() if used else settings["attention.heads"]

    def write(self, settings: Settings) -> Config:
        return {self.name: [0 if kind == CONV else settings["attention.kv_heads"] for kind in settings["layer_types"]]}


def _looks_back(settings: Settings) -> str | None:
    return "conv_L_cache is 1, and llama.cpp needs 2 or more" if settings["conv.kernel"] < 2 else None


LFM2 = DECODER.variant(
    "lfm2",
    family="lfm2",
    settings={"attention.qk_norm": "per head"},
    hf=Binding(
        "Lfm2ForCausalLM",
        MlpWidth(),
        Key("norm_eps", "norms.eps", default=1e-5),
        Key("tie_word_embeddings", "tied", default=True, aliases=("tie_embedding",)),
        Key("conv_L_cache", "conv.kernel", default=3),
        Key("conv_bias", "conv.bias"),
        Key(
            "full_attn_idxs",
            "layer_types",
            kind=list[int],
            read=lambda full, settings: tuple(FULL if layer in full else CONV for layer in range(settings["layers"])),
            write=lambda types, settings: [layer for layer, kind in enumerate(types) if kind == FULL],
        ),
        LayerTypes(FULL, CONV),
        without=["rms_norm_eps", "hidden_act"],
        defaults={
            "vocab_size": 65536,
            "hidden_size": 2560,
            "intermediate_size": 12288,
            "num_key_value_heads": 8,
            "max_position_embeddings": 128000,
            "rope_theta": 1e6,
        },
        tensors=lambda spec: [
            Row("model.layers.{i}.operator_norm.weight", names.ATTENTION_NORM),
            Row("model.layers.{i}.self_attn.q_layernorm.weight", names.Q_NORM),
            Row("model.layers.{i}.self_attn.k_layernorm.weight", names.K_NORM),
            Row("model.layers.{i}.self_attn.out_proj.weight", names.OUT),
            Row("model.layers.{i}.conv.in_proj.*", names.CONV_IN),
            Row("model.layers.{i}.conv.conv.weight", Unflatten(names.CONV_KERNEL, -1, 1)),
            Row("model.layers.{i}.conv.conv.bias", names.CONV_KERNEL, "bias"),
            Row("model.layers.{i}.conv.out_proj.*", names.CONV_OUT),
            Row("model.layers.{i}.ffn_norm.weight", names.MLP_NORM),
            Row("model.layers.{i}.feed_forward.w1.weight", names.GATE),
            Row("model.layers.{i}.feed_forward.w3.weight", names.UP),
            Row("model.layers.{i}.feed_forward.w2.weight", names.DOWN),
            Row("model.embedding_norm.weight", names.FINAL_NORM),
        ],
    ),
    gguf=Binding(
        "lfm2",
        GgufKvHeads(),
        needs_layers_of(FULL, CONV),
        Key("shortconv.l_cache", "conv.kernel"),
        Require("kernel", _looks_back),
        PLAIN_HEAD_DIM,
        tensors=lambda spec: [
            Row("blk.{i}.shortconv.in_proj.weight", names.CONV_IN),
            Row("blk.{i}.shortconv.conv.weight", names.CONV_KERNEL),
            Row("blk.{i}.shortconv.out_proj.weight", names.CONV_OUT),
            Row("token_embd_norm.weight", names.FINAL_NORM),
        ],
    ),
)
