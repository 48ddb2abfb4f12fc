"""What llama.cpp does alike for every architecture, in `llama-model.cpp` and `llama-context.cpp`."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from torch import Tensor

from ckptflow.verification import shaping
from ckptflow.verification.errors import MismatchError
from ckptflow.verification.readings.base import changed, in_layers, renamed, required
from ckptflow.verification.weight import Weight, Weights

T = TypeVar("T")

ENDS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
ATTENTION = {
    "attn_norm": "input_layernorm",
    **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    "attn_output": "self_attn.o_proj",
}
QK_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
MLP = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
LLAMA_LAYER = ATTENTION | MLP | {"ffn_norm": "post_attention_layernorm"}
POST_NORMS = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}

# llama.cpp only prints these, uses them for something other than logits, or obeys them only where a reading asks.
_HARMLESS = re.compile(
    r"vocab_size|pooling_type"
    r"|rope\.scaling\.(finetuned|original_context_length)"
    r"|rope\.scaling\.yarn_(beta_fast|beta_slow|attn_factor|ext_factor|log_multiplier)"
)


def experts(module: str = "mlp", router: str = "gate") -> dict[str, str]:
    """The names of a mixture, once `GgufModel.fuse_experts` has run."""
    return {
        "ffn_gate_inp": f"{module}.{router}",
        "ffn_gate_up_exps.weight": f"{module}.experts.gate_up_proj",
        "ffn_down_exps.weight": f"{module}.experts.down_proj",
    }


def separate_experts(module: str) -> dict[str, str]:
    """The names that `readings.experts.transposed_experts` takes."""
    return {f"ffn_{matrix}_exps": f"{module}.experts.{matrix}_proj" for matrix in ("gate", "up", "down")}


def shared_expert(module: str) -> dict[str, str]:
    return {f"ffn_{matrix}_shexp": f"{module}.{matrix}_proj" for matrix in ("gate", "up", "down")}


class GgufModel:
    """One file's keys, without the architecture's prefix, and its tensors, which the methods here may change.

    A key that is set and that the reading never asks for fails the check, since it may change the function.
    """

    def __init__(self, architecture: str, keys: dict[str, Any], weights: Weights) -> None:
        self._prefix, self.weights = f"{architecture}.", dict(weights)
        self._keys = {key.removeprefix(self._prefix): keys[key] for key in keys if key.startswith(self._prefix)}
        self._unread = set(self._keys)
        self.layers, self.width = self.key("block_count", int), self.key("embedding_length", int)
        self._blocks = self.layers

    def key(self, name: str, kind: type[T], default: T | None = None) -> T:
        """Without a default the key is required. llama.cpp refuses a value of another type."""
        self._unread.discard(name)
        if (value := self._keys.get(name, default)) is None:
            raise MismatchError(f"{self._prefix}{name} is missing")
        if type(value) is not kind:
            raise MismatchError(
                f"{self._prefix}{name} is {value!r}, but llama.cpp needs a value of type {kind.__name__}"
            )
        return value

    def has(self, name: str) -> bool:
        return name in self._keys

    def by_layer(self, name: str, kind: type[T], default: T | None = None) -> list[T]:
        """A key that holds one value for all layers, or one for each."""
        if not isinstance(self._keys.get(name), list):
            return [self.key(name, kind, default)] * self.layers
        if len(values := self.key(name, list)) != self._blocks:
            raise MismatchError(f"{self._prefix}{name} has {len(values)} values for {self._blocks} layers")
        return values[: self.layers]

    def leave_out_draft_layers(self) -> None:
        """For an architecture whose last blocks may be for multi-token prediction, which gives no logits."""
        self.layers = self._blocks - self.key("nextn_predict_layers", int, 0)

    def ignore(self, *names: str) -> None:
        """For keys that converters write, and that llama.cpp does not obey in this architecture."""
        self._unread -= set(names)

    def expect(self, name: str, value: Any) -> None:
        """For a key that may be absent, and whose other values transformers' model cannot follow."""
        if (found := self.key(name, type(value), value)) != value:
            raise MismatchError(f"{self._prefix}{name} is {found}, which changes the model's function")

    def refuse_unread_keys(self) -> None:
        self.expect("attention.causal", True)
        for name in sorted(self._unread):
            if self._keys[name] and not _HARMLESS.fullmatch(name):
                raise MismatchError(
                    f"{self._prefix}{name} is {self._keys[name]}, which may change the model's function"
                )

    @property
    def heads(self) -> int:
        if (heads := max(self.by_layer("attention.head_count", int), default=0)) < 1:
            raise MismatchError(f"{self._prefix}attention.head_count is {heads}")
        return heads

    @property
    def head_size(self) -> int:
        return self.key("attention.key_length", int, self.width // self.heads)

    @property
    def mlp_width(self) -> int:
        """The first layer's. A model that has only experts need not state one."""
        return next(iter(self.by_layer("feed_forward_length", int, 0 if self.has("expert_count") else None)), 0)

    def expect_square_queries(self) -> None:
        if self.heads * self.head_size != self.width:
            raise MismatchError(f"{self._prefix}attention.key_length must be the width divided by the heads")

    def sizes(self) -> dict[str, Any]:
        """Under the names that every config class of transformers takes."""
        return {
            "vocab_size": required(self.weights, "token_embd.weight").shape[0],
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.key("context_length", int),
            "tie_word_embeddings": "output.weight" not in self.weights,
            "pad_token_id": None,  # a class's default may lie outside the vocabulary
        }

    def llama_config(self, model_type: str, *, partial: bool = False, eps: str = "rms_epsilon") -> dict[str, Any]:
        """For a model with grouped attention, RoPE and a gated MLP. `eps` ends the name of its norms' key."""
        if self.key("attention.value_length", int, self.width // self.heads) != self.head_size:
            raise MismatchError(f"{self._prefix}attention.value_length is not the keys' length")
        return self.sizes() | {
            "model_type": model_type,
            "intermediate_size": self.mlp_width,
            "num_key_value_heads": max(self.by_layer("attention.head_count_kv", int, self.heads)),
            "head_dim": self.head_size,
            "rms_norm_eps": self.key(f"attention.layer_norm_{eps}", float),
            "rope_parameters": self.rope(partial=partial),
        }

    def rope(self, *, partial: bool = False) -> dict[str, Any]:
        """`partial` says that transformers' model can turn only a part of each head."""
        rope: dict[str, Any] = {"rope_type": "default", "rope_theta": self.key("rope.freq_base", float, 10000.0)}
        if not partial:
            self.expect("rope.dimension_count", self.head_size)
        elif (turned := self.key("rope.dimension_count", int, self.head_size)) != self.head_size:
            rope["partial_rotary_factor"] = math.nextafter(turned / self.head_size, 1)  # transformers rounds down
        else:
            rope["partial_rotary_factor"] = 1.0
        kind = self.key("rope.scaling.type", str, "linear")
        factor = self.key("rope.scaling.factor", float, self.key("rope.scale_linear", float, 0.0)) or 1.0
        if kind == "yarn":
            original = self.key("rope.scaling.original_context_length", int, self.key("context_length", int))
            return rope | {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
        if kind not in ("none", "linear"):
            raise MismatchError(f"{self._prefix}rope.scaling.type is {kind}, which changes the model's function")
        return rope | {"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else rope

    def rope_divisors(self, layer_type: str = "") -> dict[str, Tensor]:
        """For an architecture that loads `rope_freqs`."""
        divisors = self.weights.pop("rope_freqs.weight", None)
        return {layer_type: divisors.read().double()} if divisors else {}

    def layer_types(self, period: int) -> list[str]:
        """Windows in all layers but the last of each period, which a key can change unless it is a list."""
        if isinstance(self._keys.get(pattern := "attention.sliding_window_pattern"), list):
            self.ignore(pattern)
        else:
            period = self.key(pattern, int, period)
        is_full = (period and layer % period == period - 1 for layer in range(self.layers))
        return ["full_attention" if full else "sliding_attention" for full in is_full]

    def expert_counts(self, count: str = "num_local_experts") -> dict[str, Any]:
        return {count: self.key("expert_count", int), "num_experts_per_tok": self.key("expert_used_count", int)}

    def fuse_experts(self, *, may_be_fused: bool = False) -> None:
        """`may_be_fused` says that llama.cpp takes the gate and up projections as one tensor too."""
        if not may_be_fused:
            self.refuse_tensors(r"\.ffn_gate_up_exps\.")
        for gate, up, both in self.pop_pairs("ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps"):
            self.weights[both] = shaping.fused_experts(gate, up)

    def pop_pairs(self, first: str, second: str, both: str) -> Iterator[tuple[Weight, Weight, str]]:
        """Takes two matrices out of each layer that has the first. With them comes the full name of `both`."""
        for name in [name for name in self.weights if name.endswith(f".{first}.weight")]:
            required(self.weights, other := name.replace(first, second))
            yield self.weights.pop(name), self.weights.pop(other), name.replace(first, both)

    def change(self, pattern: str, change: Callable[[Weight], Weight]) -> None:
        """Applies `change` to each tensor in whose name the regular expression is found."""
        self.weights = changed(self.weights, pattern, change)

    def unpair_rope(self) -> None:
        """For the architectures that `llama_model_rope_type` lists as `LLAMA_ROPE_TYPE_NORM`, unless transformers'
        model turns neighbouring rows too."""
        self.change(r"\.attn_[qk]\.", lambda weight: shaping.unpaired(weight, self.head_size))

    def optional_biases(self, *modules: str, always: bool = False) -> bool:
        """Whether transformers' model needs biases here. It takes all or none, so any that are absent become zeros."""
        matrices = [name for name in self.weights if name.endswith(tuple(f".{module}.weight" for module in modules))]
        biases = {name.replace(".weight", ".bias"): shaping.zeros(self.weights[name].shape[0]) for name in matrices}
        if needed := always or not biases.keys().isdisjoint(self.weights):
            self.weights = biases | self.weights
        return needed

    def qkv_biases(self) -> bool:
        """`attention_bias` of a class in which it covers the output too, where llama.cpp adds none."""
        self.refuse_tensors(r"attn_output\.bias")
        return self.optional_biases("attn_q", "attn_k", "attn_v", "attn_output")

    def offset_norms(self, pattern: str = r"norm\.weight") -> None:
        """For norms that multiply by the stored weight, where transformers' multiply by one more than theirs."""
        self.change(pattern, lambda weight: shaping.mapped(weight, lambda values: values - 1))

    def refuse_tensors(self, pattern: str) -> None:
        """For those that transformers' model could take, and llama.cpp's does not."""
        if name := next((name for name in self.weights if re.search(pattern, name)), None):
            raise MismatchError(f"llama.cpp has no place for {name}")

    def renamed(
        self, layer: Mapping[str, str], ends: Mapping[str, str] = ENDS, prefix: str = "model.layers"
    ) -> Weights:
        """The tensors under transformers' names. `layer` and `ends` are tables for `readings.base.renamed`."""
        return renamed(self.weights, {**in_layers("blk", layer, prefix), **ends})
