"""`params.json`, as Meta writes it and as Mistral does."""

import msgspec

from ckptflow.bindings import Binding, Key, implied
from ckptflow.bindings.keys import Config, KeyRow
from ckptflow.formats.base import EVEN_HEADS
from ckptflow.plan.ops import round_up
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Count, Real
from ckptflow.spec import Settings
from ckptflow.spec.rope import Scaling, llama3

CONTEXT, ROPE_FACTOR = implied("context"), implied("rope_factor")
LLAMA3_VOCAB = 128256
REFERENCE_ROPE_FACTOR = 8.0  # in Meta's code, for every model
# `use_scaled_rope` does not give the factor. These are the published models', by width and layers.
ROPE_FACTORS = {(2048, 16): 32.0, (3072, 28): 32.0, (4096, 32): 8.0, (8192, 80): 8.0, (16384, 126): 8.0}


class _MlpKeys(msgspec.Struct):
    multiple_of: Count = 256
    ffn_dim_multiplier: Real | None = None


class _MlpWidth(KeyRow):
    """8/3 of the width, times a multiplier, rounded up. LLaMA 1's code has no multiplier, so it is the last resort."""

    name, names = "multiple_of", _MlpKeys.__struct_fields__

    def read(self, config: Config, settings: Settings) -> None:
        keys, usual = as_type(config, _MlpKeys, self.name), 8 * settings["width"] // 3
        settings["mlp.width"] = round_up(int(usual * (keys.ffn_dim_multiplier or 1)), keys.multiple_of)

    def write(self, settings: Settings) -> Config:
        wanted, usual = settings["mlp.width"], 8 * settings["width"] // 3
        if wanted < usual:
            return msgspec.structs.asdict(_MlpKeys(1, (wanted + 0.5) / usual))
        return {"multiple_of": 256 if round_up(usual, 256) == wanted else wanted}


def _published_factor(scaling: Scaling | None, settings: Settings) -> float | None:
    published = ROPE_FACTORS.get((settings["width"], settings["layers"]))
    return published if scaling and scaling.factor == published else None


_SHARED = (
    Key("dim", "width"),
    Key("n_layers", "layers"),
    Key("n_heads", "attention.heads"),
    Key(
        "n_kv_heads",
        "attention.kv_heads",
        write=lambda heads, settings: None if heads == settings["attention.heads"] else heads,
    ),
    Key("vocab_size", "vocab"),
    Key("norm_eps", "norms.eps", default=1e-5),
    Key("rope_theta", "rope.theta"),
    Key(CONTEXT, "context"),
)
META = Binding(
    "meta",
    *_SHARED,
    _MlpWidth(),
    EVEN_HEADS,
    Key(
        "use_scaled_rope",
        "rope.scaling",
        kind=bool,
        read=lambda is_on, settings: llama3(REFERENCE_ROPE_FACTOR) if is_on else None,
        write=lambda scaling, settings: bool(scaling),
    ),
    Key(ROPE_FACTOR, "rope.scaling", kind=Real, read=lambda factor, settings: llama3(factor), write=_published_factor),
)
MISTRAL = Binding(
    "mistral",
    *_SHARED,
    Key("hidden_dim", "mlp.width"),
    Key("head_dim", "attention.head_dim"),
    Key("sliding_window", "attention.window"),
    Key("tied_embeddings", "tied"),
)


def published_context(params: Config, vocab: int) -> int | None:
    width, has_usual_base = params.get("dim"), params.get("rope_theta") in (None, 10000)
    if vocab == LLAMA3_VOCAB:
        return 131072 if params.get("use_scaled_rope") else 8192
    if params.get("hidden_dim") == 14336 and width == 4096 and vocab in (32000, 32768):
        return 32768  # Mistral 7B
    if vocab == 32000 and width in (4096, 5120, 6656, 8192) and has_usual_base:
        is_ungrouped = params.get("n_kv_heads") in (None, params.get("n_heads"))
        return 2048 if params.get("norm_eps") == 1e-6 or (width == 8192 and is_ungrouped) else 4096
    return None
