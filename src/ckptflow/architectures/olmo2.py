"""OLMo 2: norms after each part instead of before it, and one norm over all the heads of Q and of K."""

from ckptflow.architectures.decoder import ATTENTION_BIAS, DECODER, PLAIN_HEAD_DIM, UNTIED
from ckptflow.bindings import Binding

OLMO2 = DECODER.variant(
    "olmo2",
    settings={
        "norms.before_attention": False,
        "norms.after_attention": True,
        "norms.before_mlp": False,
        "norms.after_mlp": True,
        "attention.qk_norm": "over all heads",
    },
    hf=Binding("Olmo2ForCausalLM", ATTENTION_BIAS, defaults={"vocab_size": 50304, "rms_norm_eps": 1e-5}),
    gguf=Binding("olmo2", UNTIED, PLAIN_HEAD_DIM),
)
