"""OLMo 3: an OLMo 2 with a window in three layers of four, whose RoPE is never scaled."""

from ckptflow.architectures.olmo2 import OLMO2
from ckptflow.bindings import Binding, Fixed, Ignored
from ckptflow.bindings.hf_rope import RopeByLayerType
from ckptflow.bindings.windows import HF_WINDOW, GgufPeriod, LayerTypes, full_every, gguf_window

OLMO3 = OLMO2.variant(
    "olmo3",
    settings={"layer_types": lambda settings: full_every(4, settings)},
    hf=Binding(
        "Olmo3ForCausalLM",
        HF_WINDOW,
        LayerTypes(),
        RopeByLayerType(5e5),  # in transformers, `rope_theta` does not reach the sliding layers
        defaults={"rope_theta": 5e5, "sliding_window": 4096},
    ),
    gguf=Binding(
        "olmo2",
        gguf_window(is_optional=True),
        GgufPeriod(4),
        Ignored("rope.freq_base_swa"),  # llama.cpp reads it, and then turns every layer by the same base
        Fixed("local_rope.scaling", None),
    ),
)
