from support.architectures import Tiny

SCALES = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 0.4, "logits_scaling": 6.0}
ROWS = {
    "granite": Tiny("granite", SCALES | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": Tiny("granitemoe", SCALES | {"num_local_experts": 5, "num_experts_per_tok": 3}),
}
