"""Ministral 3: a Mistral with yarn, whose queries grow past the context that it was first trained on."""

from ckptflow.architectures.llama import MISTRAL
from ckptflow.bindings import Binding
from ckptflow.bindings.gguf_rope import YarnKey
from ckptflow.bindings.hf_rope import ORIGINAL, Rope
from ckptflow.bindings.keys import Config, KeyRow
from ckptflow.records.documents import as_type
from ckptflow.records.settings import Count
from ckptflow.spec import Settings
from ckptflow.spec.parts import Temperature

_BETA = "llama_4_scaling_beta"
_USUAL_YARN = {"rope_type": "yarn", "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}


def _read_temperature(config: Config, settings: Settings, scale_key: str, length_key: str) -> None:
    if scale := as_type(config.get(scale_key) or 0.0, float, scale_key):
        length: int = as_type(config.get(length_key) or settings["context"], Count, length_key)
        settings["attention.temperature"] = Temperature(scale, length)


class HfRope(Rope):
    """Only in the newer spelling, which the class has had from the start."""

    def __init__(self) -> None:
        super().__init__(default=_USUAL_YARN | {"rope_theta": 1e6, ORIGINAL: 16384, _BETA: 0.1})
        self.carries = {"rope.scaling": "rope_parameters", "attention.temperature": _BETA}

    def read(self, config: Config, settings: Settings) -> None:
        super().read(config, settings)
        _read_temperature(self.parameters(config), settings, _BETA, ORIGINAL)

    def write(self, settings: Settings) -> Config:
        config = super().write(settings)
        temperature = settings["attention.temperature"] or Temperature(0.0, settings["context"])
        fields = {"rope_theta": config["rope_theta"], _BETA: temperature.scale, ORIGINAL: temperature.length}
        return {"rope_parameters": fields | config["rope_scaling"]}


class GgufTemperature(KeyRow):
    name = "attention.temperature_scale"
    names = (name, "rope.scaling.original_context_length")

    def read(self, config: Config, settings: Settings) -> None:
        _read_temperature(config, settings, *self.names)

    def write(self, settings: Settings) -> Config:
        found = settings["attention.temperature"]
        return dict(zip(self.names, (found.scale, found.length), strict=True)) if found else {}


MINISTRAL3 = MISTRAL.variant(
    "ministral3",
    wrappers={"mistral3": {}},
    hf=Binding(
        "Ministral3ForCausalLM",
        HfRope(),
        defaults={
            "vocab_size": 131072,
            "num_hidden_layers": 34,
            "head_dim": 128,
            "max_position_embeddings": 262144,
            "rms_norm_eps": 1e-5,
            "sliding_window": None,
        },
    ),
    gguf=Binding(
        "mistral3",
        YarnKey("yarn_beta_fast", lambda beta: {"beta_fast": beta}, lambda yarn: float(yarn.beta_fast)),
        YarnKey("yarn_beta_slow", lambda beta: {"beta_slow": beta}, lambda yarn: float(yarn.beta_slow)),
        YarnKey(
            "yarn_log_multiplier",
            lambda weight: {"mscale": 1.0, "mscale_all_dim": weight},
            lambda yarn: yarn.mscale_all_dim if yarn.mscale else None,
        ),
        GgufTemperature(),
    ),
)
