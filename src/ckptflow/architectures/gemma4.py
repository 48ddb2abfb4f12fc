"""Gemma 4: heads of two sizes, layers that share keys and values, per-layer embeddings, and experts beside the MLP."""

import msgspec

from ckptflow.architectures.decoder import WIDTH_OF_WHOLE_HEADS
from ckptflow.architectures.gemma import GEMMA3
from ckptflow.bindings import Binding, Key, Left, Only, Require, UnhandledError, implied
from ckptflow.bindings.gguf_rope import DIVISORS
from ckptflow.bindings.hf_rope import SHARE, kind_of, read_rope, share_of, stated
from ckptflow.bindings.keys import Config, KeyRow
from ckptflow.bindings.windows import LayerTypes, full_every, gguf_window, needs_layers_of
from ckptflow.plan.layout import Row
from ckptflow.plan.ops import Stack
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Count, Real
from ckptflow.spec import Settings, Spec, names
from ckptflow.spec.model import FULL, SLIDING
from ckptflow.spec.rope import Proportional

_NEVER_TURNS = 1e30  # as a divisor of a frequency
_HEAD_PATHS = {FULL: "attention.{}", SLIDING: "attention.local_{}"}


def _proportional(factor: float, pairs: int, head_dim: int) -> Proportional | None:
    return None if (factor, 2 * pairs) == (1, head_dim) else Proportional(factor, share_of(2 * pairs, head_dim))


def _turned_pairs(share: float, head_dim: int) -> int:
    return min(int(share * head_dim // 2), head_dim // 2)


def _by_layer_type(name: str, values: list[int], settings: Settings, field: str) -> None:
    """Sets a size of the heads from its value in each layer."""
    for kind, path in _HEAD_PATHS.items():
        found = {value for value, its in zip(values, settings["layer_types"], strict=False) if its == kind}
        if len(found) > 1:
            raise UnhandledError(f"{name} differs between layers of one type, which is not handled")
        settings[path.format(field)] = found.pop() if found else values[0]


class _Heads(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class _HeadKeys(msgspec.Struct):
    head_dim: Count
    num_key_value_heads: Count
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, Config] | None = None


class HfHeads(KeyRow):
    """The published configs give the full layers' sizes by two keys. transformers saves them layer by layer."""

    name, names = "per_layer_config", _HeadKeys.__struct_fields__
    carries = {"attention.head_dim": "global_head_dim", "attention.kv_heads": "num_global_key_value_heads"}

    def read(self, config: Config, settings: Settings) -> None:
        keys = as_type(config, _HeadKeys, self.name)
        kv_heads = keys.num_global_key_value_heads if settings["attention.values_are_keys"] else None
        layers = [
            _Heads(keys.global_head_dim, kv_heads) if kind == FULL else _Heads() for kind in settings["layer_types"]
        ]
        if self.name in config:
            given = {layer.lstrip("0") or "0": fields for layer, fields in (keys.per_layer_config or {}).items()}
            if odd := {key for fields in given.values() for key in fields} - set(_Heads.__struct_fields__):
                raise UnhandledError(f"{self.name} sets {min(odd)!r:.80}, which is not handled")
            layers = [as_type(given.get(str(layer), {}), _Heads, self.name) for layer in range(len(layers))]
        _by_layer_type(self.name, [heads.head_dim or keys.head_dim for heads in layers], settings, "head_dim")
        counts = [heads.num_key_value_heads or keys.num_key_value_heads for heads in layers]
        _by_layer_type(self.name, counts, settings, "kv_heads")

    def write(self, settings: Settings) -> Config:
        head_dim, kv_heads = settings["attention.head_dim"], settings["attention.kv_heads"]
        config = {
            "head_dim": settings["attention.local_head_dim"],
            "num_key_value_heads": settings["attention.local_kv_heads"],
            "global_head_dim": head_dim,
            "num_global_key_value_heads": kv_heads,
        }
        if kv_heads != settings["attention.local_kv_heads"] and not settings["attention.values_are_keys"]:
            full = (layer for layer, kind in enumerate(settings["layer_types"]) if kind == FULL)
            config[self.name] = {str(layer): msgspec.to_builtins(_Heads(head_dim, kv_heads)) for layer in full}
        return config


class HfRope(KeyRow):
    name, names = "rope", ("rope_parameters",)
    carries = dict.fromkeys(("rope.scaling", "local_rope.scaling"), "rope_parameters")
    _DEFAULT: Config = {
        FULL: {"rope_type": "proportional", SHARE: 0.25, "rope_theta": 1e6},
        SLIDING: {"rope_theta": 1e4},
    }

    def read(self, config: Config, settings: Settings) -> None:
        nested = stated(config, "rope_parameters") or self._DEFAULT
        full, head_dim = stated(nested, FULL), settings["attention.head_dim"]
        read_rope(stated(nested, SLIDING), settings, "local_rope", is_partial=False)
        is_proportional = kind_of(full) == "proportional"
        read_rope(full | {"rope_type": "default"} if is_proportional else full, settings, "rope", is_partial=False)
        if is_proportional:
            factor, share = (as_type(full.get(key, 1.0), Real, key) for key in ("factor", SHARE))
            settings["rope.scaling"] = _proportional(factor, _turned_pairs(share, head_dim), head_dim)

    def write(self, settings: Settings) -> Config:
        def parameters(part: str) -> Config:
            scaling = msgspec.to_builtins(settings[f"{part}.scaling"]) or {"rope_type": "default"}
            return {**scaling, "rope_theta": settings[f"{part}.theta"]}

        return {"rope_parameters": {FULL: parameters("rope"), SLIDING: parameters("local_rope")}}


class GgufRope(KeyRow):
    name, names = "rope.scaling", (DIVISORS,)

    def read(self, config: Config, settings: Settings) -> None:
        divisors, head_dim = config.get(DIVISORS, ()), settings["attention.head_dim"]
        turned = [divisor for divisor in divisors if 0 < divisor < _NEVER_TURNS / 2]
        if 2 * len(divisors) != head_dim or len(set(turned)) > 1 or turned != list(divisors[: len(turned)]):
            raise UnhandledError(f"{DIVISORS} is missing, or is not a proportional RoPE")
        settings["rope.scaling"] = _proportional(turned[0] if turned else 1.0, len(turned), head_dim)

    def write(self, settings: Settings) -> Config:
        scaling, head_dim = settings["rope.scaling"], settings["attention.head_dim"]
        if not isinstance(scaling, Proportional):
            scaling = Proportional(1.0, 1.0)
        pairs = _turned_pairs(scaling.partial_rotary_factor, head_dim)
        return {DIVISORS: (scaling.factor,) * pairs + (_NEVER_TURNS,) * (head_dim // 2 - pairs)}


class GgufLayers(KeyRow):
    """What varies by layer: each key is a list, or one value for all. A full layer may lack V."""

    name = "layers"
    names = ("attention.sliding_window_pattern", "attention.head_count_kv", "feed_forward_length")

    @staticmethod
    def _widths(settings: Settings, width: int, is_doubled: bool) -> list[int]:
        first_shared = settings["layers"] - settings["attention.shared_kv_layers"]
        return [width * (2 if is_doubled and layer >= first_shared else 1) for layer in range(settings["layers"])]

    def read(self, config: Config, settings: Settings) -> None:
        def by_layer(name: str) -> list[int]:
            value = config.get(name)
            values = [int(item) for item in value] if isinstance(value, list) else [value] * settings["layers"]
            if len(values) != settings["layers"]:
                raise UnhandledError(f"{name} does not have a value for each layer")
            return as_type(values, list[int] if name == self.names[0] else list[Count], name)

        flags, kv_heads, widths = map(by_layer, self.names)
        settings["layer_types"] = types = tuple(SLIDING if flag else FULL for flag in flags)
        _by_layer_type(self.names[1], kv_heads, settings, "kv_heads")
        settings["mlp.width"], settings["mlp.doubles_with_shared_kv"] = widths[0], widths[-1] != widths[0]
        if widths != self._widths(settings, widths[0], widths[-1] != widths[0]):
            raise UnhandledError(f"{self.names[2]} varies in a way that is not handled")
        if FULL in types:
            settings["attention.values_are_keys"] = not config.get(implied(f"blk.{types.index(FULL)}.attn_v.weight"))

    def write(self, settings: Settings) -> Config:
        types = settings["layer_types"]
        kv_heads = [settings[_HEAD_PATHS[kind].format("kv_heads")] for kind in types]
        widths = self._widths(settings, settings["mlp.width"], settings["mlp.doubles_with_shared_kv"])
        config: Config = {self.names[0]: [kind == SLIDING for kind in types]}
        for name, values in zip(self.names[1:], (kv_heads, widths), strict=True):
            config[name] = values if len(set(values)) > 1 else values[0]
        has_values = not settings["attention.values_are_keys"]
        return config | {implied(f"blk.{layer}.attn_v.weight"): has_values for layer in range(len(types))}


class LastLayerIsFull(KeyRow):
    """transformers makes it so, whatever the config says."""

    name = "last layer"

    def read(self, config: Config, settings: Settings) -> None:
        settings["layer_types"] = (*settings["layer_types"][:-1], FULL)


def _shares_as_llama_cpp(settings: Settings) -> str | None:
    """Its full layers take the keys of the last layer that has any, and its sliding ones those of the layer before."""
    types, shared = settings["layer_types"], settings["attention.shared_kv_layers"]
    own = types[: len(types) - shared]
    if shared and (own[-1:] != (FULL,) or (SLIDING in types[-shared:] and own[-2:-1] != (SLIDING,))):
        return f"num_kv_shared_layers is {shared}, and llama.cpp needs a sliding layer and then a full one before those"
    return None


def _if_experts(size: int, settings: Settings) -> int | None:
    return size if settings["experts.count"] else None


def _unused_keys(template: str) -> Left:
    """The published files have K and V in the layers that take another's."""

    def pattern(spec: Spec) -> str:
        return template.format("|".join(str(layer) for layer in range(spec.layers) if not spec.has_kv(layer)))

    return Left(pattern)


GEMMA4 = GEMMA3.variant(
    "gemma4_text",
    family="gemma4",
    wrappers={"gemma4": {}},
    settings={
        "norms.offset": 0.0,
        "attention.scale": 1.0,
        "local_rope.dim": lambda settings: settings["attention.local_head_dim"],
        "experts.beside_mlp": lambda settings: settings["experts.count"] > 0,
        "layer_scales": True,
        "layer_types": lambda settings: full_every(6, settings),
    },
    hf=Binding(
        "Gemma4ForCausalLM",
        LayerTypes(),
        LastLayerIsFull(),
        Key("attention_k_eq_v", "attention.values_are_keys"),
        HfHeads(),
        HfRope(),
        Key("num_kv_shared_layers", "attention.shared_kv_layers"),
        Key("use_double_wide_mlp", "mlp.doubles_with_shared_kv"),
        Key("hidden_size_per_layer_input", "layer_inputs.width"),
        Key("vocab_size_per_layer_input", "layer_inputs.vocab", default=262144),
        Key("num_experts", "experts.count", write=_if_experts),
        Key("top_k_experts", "experts.used", write=_if_experts),
        Key("moe_intermediate_size", "experts.width", write=_if_experts),
        Key(
            "enable_moe_block",
            "experts.count",
            default=False,
            kind=bool,
            read=lambda is_on, settings: settings["experts.count"] if is_on else 0,
            write=lambda count, settings: count > 0,
        ),
        Only("use_bidirectional_attention", "vision"),
        without=[
            *("head_dim", "num_key_value_heads", "per_layer_config", "rope", "layer_types", "sliding_window_pattern"),
            *("query_pre_attn_scalar", WIDTH_OF_WHOLE_HEADS.name),
        ],
        defaults={
            "vocab_size": 262144,
            "num_hidden_layers": 30,
            "sliding_window": 512,
            "hidden_size_per_layer_input": 256,
        },
        tensors=lambda spec: [
            Row("model.embed_tokens_per_layer.weight", names.LAYER_EMBEDDING),
            Row("model.per_layer_model_projection.weight", names.LAYER_PROJECTION),
            Row("model.per_layer_projection_norm.weight", names.LAYER_PROJECTION_NORM),
            Row("model.layers.{i}.router.proj.weight", names.ROUTER),
            Row("model.layers.{i}.router.scale", names.ROUTER_SCALE),
            Row("model.layers.{i}.router.per_expert_scale", names.EXPERT_SCALES),
            Row("model.layers.{i}.experts.gate_up_proj", Stack(names.EXPERT_GATE, names.EXPERT_UP)),
            Row("model.layers.{i}.experts.down_proj", names.EXPERT_DOWN),
            Row("model.layers.{i}.pre_feedforward_layernorm_2.weight", names.EXPERTS_NORM),
            Row("model.layers.{i}.post_feedforward_layernorm_1.weight", names.POST_DENSE_NORM),
            Row("model.layers.{i}.post_feedforward_layernorm_2.weight", names.POST_EXPERTS_NORM),
            Row("model.layers.{i}.per_layer_input_gate.weight", names.LAYER_INPUT_GATE),
            Row("model.layers.{i}.per_layer_projection.weight", names.LAYER_INPUT_OUT),
            Row("model.layers.{i}.post_per_layer_input_norm.weight", names.LAYER_INPUT_NORM),
            Row("model.layers.{i}.layer_scalar", names.LAYER_SCALE),
        ],
        left=[_unused_keys(r"layers\.({})\.self_attn\.(k_proj|v_proj|k_norm)\..*")],
    ),
    gguf=Binding(
        "gemma4",
        Key("attention.shared_kv_layers", "attention.shared_kv_layers"),
        GgufLayers(),
        gguf_window(),
        needs_layers_of(FULL, SLIDING),
        Key("attention.value_length_swa", "attention.local_head_dim"),
        Key("attention.key_length_swa", "attention.local_head_dim"),
        Key("rope.dimension_count_swa", "local_rope.dim"),
        GgufRope(),
        Key(  # without the key, llama.cpp caps at 30
            "final_logit_softcapping",
            "logit_softcap",
            default=30.0,
            kind=float,
            read=lambda cap, settings: cap or None,
            write=lambda cap, settings: cap or 0.0,
        ),
        Key("embedding_length_per_layer_input", "layer_inputs.width"),
        Key("expert_count", "experts.count", write=_if_experts),
        Key("expert_used_count", "experts.used", write=_if_experts),
        Key("expert_feed_forward_length", "experts.width", write=_if_experts),
        Require("shared keys", _shares_as_llama_cpp),
        without=[*GgufLayers.names, "attention.scale"],
        tensors=lambda spec: [
            Row("per_layer_token_embd.weight", names.LAYER_EMBEDDING),
            Row("per_layer_model_proj.weight", names.LAYER_PROJECTION),
            Row("per_layer_proj_norm.weight", names.LAYER_PROJECTION_NORM),
            Row("blk.{i}.ffn_gate_inp.scale", names.ROUTER_SCALE),
            Row("blk.{i}.ffn_down_exps.scale", names.EXPERT_SCALES),
            Row("blk.{i}.ffn_gate_up_exps.weight", Stack(names.EXPERT_GATE, names.EXPERT_UP)),
            Row("blk.{i}.pre_ffw_norm_2.weight", names.EXPERTS_NORM),
            Row("blk.{i}.post_ffw_norm_1.weight", names.POST_DENSE_NORM),
            Row("blk.{i}.post_ffw_norm_2.weight", names.POST_EXPERTS_NORM),
            Row("blk.{i}.inp_gate.weight", names.LAYER_INPUT_GATE),
            Row("blk.{i}.proj.weight", names.LAYER_INPUT_OUT),
            Row("blk.{i}.post_norm.weight", names.LAYER_INPUT_NORM),
            Row("blk.{i}.layer_output_scale.weight", names.LAYER_SCALE),
        ],
        left=[_unused_keys(r"blk\.({})\.attn_(k|v|k_norm)\.weight")],
    ),
)
