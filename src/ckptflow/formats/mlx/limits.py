"""What mlx-lm's model files cannot run or only approximate, where leaving out a key does not say it."""

from collections.abc import Callable, Iterator

from ckptflow.architectures.phi import HfLongRope
from ckptflow.bindings import Key, Require
from ckptflow.bindings.windows import full_every
from ckptflow.records.settings import Count
from ckptflow.spec import Settings, Spec
from ckptflow.spec.model import SLIDING, LayerType
from ckptflow.spec.rope import Dynamic, LongRope, Yarn


def period(name: str, others: LayerType = SLIDING) -> Key:
    """mlx-lm looks at the first full layer's cache, so the period cannot be longer than the model."""

    def read(period: int, settings: Settings) -> tuple[LayerType, ...]:
        return full_every(period, settings, others)

    def write(types: tuple[LayerType, ...], settings: Settings) -> int:
        return next((period for period in range(1, len(types)) if read(period, settings) == types), len(types))

    return Key(name, "layer_types", kind=Count, read=read, write=write)


def _refuse(reason: str, applies: Callable[[Settings], object]) -> Require:
    return Require(reason, lambda settings: reason if applies(settings) else None)


def layers_of(*kinds: LayerType) -> Require:
    """mlx-lm builds each kind's mask from the cache of its first layer."""
    reason = f"layer_types needs a layer of {' and one of '.join(kinds)} in this format"
    return _refuse(reason, lambda settings: set(kinds) - set(settings["layer_types"]))


def _depends_on_length(settings: Settings) -> bool:
    return isinstance(rope := settings["rope.scaling"], LongRope) and rope.short_factor != rope.long_factor


def _has_own_amplitude(settings: Settings) -> bool:
    return "attention_factor" in (HfLongRope().write(settings)["rope_scaling"] or {})


LONGROPE = (
    _refuse("rope_scaling is longrope, whose long_factor the format would use for short texts too", _depends_on_length),
    _refuse("rope_scaling has a factor or an attention_factor, which the format lacks", _has_own_amplitude),
)
NO_DYNAMIC_ROPE = _refuse(
    "rope_scaling is dynamic, which the format lacks", lambda settings: isinstance(settings["rope.scaling"], Dynamic)
)
EITHER_GELU = _refuse(
    "hidden_act is no GELU, and the format has no other",
    lambda settings: settings["mlp.activation"] not in ("gelu", "gelu_new"),
)
GROUPED_EXPERTS = (
    _refuse(
        "norm_topk_prob is true, which the format ignores when num_experts_per_tok is 1",
        lambda settings: settings["routing.normalised"] and settings["experts.used"] == 1,
    ),
    _refuse("n_shared_experts is 0, and the format needs one", lambda settings: not settings["experts.shared_width"]),
)
DEEPSEEK_LAYERS = _refuse(
    "num_hidden_layers is above 61, and the format drops the layer of that number",
    lambda settings: settings["layers"] > 61,
)
GEMMA4_KV_HEADS = _refuse(
    "per_layer_config gives the full layers other K/V heads, which the format has only with attention_k_eq_v",
    lambda settings: (
        settings["attention.kv_heads"] != settings["attention.local_kv_heads"]
        and not settings["attention.values_are_keys"]
    ),
)
LLAMA4_CHUNKS = _refuse(
    "attention_chunk_size is null, and the format needs one", lambda settings: not settings["attention.window"]
)
LLAMA4_EPS = _refuse(
    "rms_norm_eps is above 1e-05, too far from the 1e-06 with which the format norms queries and keys",
    lambda settings: settings["attention.qk_norm"] and settings["norms.eps"] > 1.001e-5,
)
LOOKS_BACK = _refuse(
    "the convolution's kernel is 1 long, and the format needs 2 or more",
    lambda settings: max(settings["conv.kernel"], settings["linear.kernel"]) < 2,
)


def note_on_gelu(spec: Spec) -> Iterator[str]:
    if spec.mlp.activation == "gelu":
        yield "mlx-lm computes this model's GELU by the tanh approximation, which is off by up to 0.0005"


def note_on_embedding_scale(spec: Spec) -> Iterator[str]:
    if not spec.embedding_scale.is_integer():
        yield "mlx-lm rounds the embedding's scale to bfloat16 in every dtype, as transformers does in bfloat16"


def note_on_yarn(spec: Spec) -> Iterator[str]:
    if isinstance(spec.rope.scaling, Yarn) and not spec.rope.scaling.truncate:
        yield (
            "mlx-lm rounds the ends of yarn's ramp to whole dimensions, where this model says `truncate: false`; "
            "it does so for every gpt-oss folder, and its logits differ a little from transformers'"
        )


def note_on_groups(spec: Spec) -> Iterator[str]:
    if spec.routing.groups > 1:
        yield (
            "mlx-lm scores the experts outside the best groups at 0, where transformers excludes them; "
            "the two differ only for a token whose last chosen expert has a negative score with its bias"
        )


def note_on_qk_norm(spec: Spec) -> Iterator[str]:
    if spec.attention.qk_norm and spec.norms.eps != 1e-6:
        yield f"mlx-lm norms queries and keys with an eps of 1e-06, where this model has {spec.norms.eps:g}"
