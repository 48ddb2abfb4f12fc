"""The canonical modules. `{i}` is the layer and `{e}` the expert. A matrix is [out, in]."""

EMBEDDING, POSITIONS, FINAL_NORM, HEAD = "embedding", "positions", "final_norm", "head"
ATTENTION_NORM, POST_ATTENTION_NORM = "{i}.attention_norm", "{i}.post_attention_norm"
MLP_NORM, POST_MLP_NORM = "{i}.mlp_norm", "{i}.post_mlp_norm"
# The rows of Q and K are in the order in which transformers' class for the architecture takes them.
Q, K, V, OUT, Q_NORM, K_NORM = "{i}.q", "{i}.k", "{i}.v", "{i}.out", "{i}.q_norm", "{i}.k_norm"
SINKS = "{i}.sinks"
# Latent attention. With a rank for the queries, Q takes the output of Q_DOWN.
Q_DOWN, Q_DOWN_NORM, KV_DOWN, KV_DOWN_NORM = "{i}.q_down", "{i}.q_down_norm", "{i}.kv_down", "{i}.kv_down_norm"
K_UP, V_UP = "{i}.k_up", "{i}.v_up"
# Linear attention. The value heads that share a key head lie together.
LINEAR_Q, LINEAR_K, LINEAR_V, LINEAR_GATE = "{i}.linear.q", "{i}.linear.k", "{i}.linear.v", "{i}.linear.gate"
LINEAR_QK_KERNEL, LINEAR_V_KERNEL = "{i}.linear.qk_kernel", "{i}.linear.v_kernel"
LINEAR_BETA, LINEAR_ALPHA, LINEAR_LOG_DECAY = "{i}.linear.beta", "{i}.linear.alpha", "{i}.linear.log_decay"
LINEAR_STEP, LINEAR_NORM, LINEAR_OUT = "{i}.linear.step", "{i}.linear.norm", "{i}.linear.out"
CONV_IN, CONV_KERNEL, CONV_OUT = "{i}.conv.in", "{i}.conv.kernel", "{i}.conv.out"
GATE, UP, DOWN = "{i}.gate", "{i}.up", "{i}.down"
ROUTER, ROUTER_CHOICE = "{i}.router", "{i}.router_choice"
EXPERT_GATE, EXPERT_UP, EXPERT_DOWN = "{i}.experts.{e}.gate", "{i}.experts.{e}.up", "{i}.experts.{e}.down"
SHARED_GATE, SHARED_UP, SHARED_DOWN = "{i}.shared.gate", "{i}.shared.up", "{i}.shared.down"
SHARED_ROUTER = "{i}.shared.router"
# Where experts run beside the MLP.
ROUTER_SCALE, EXPERT_SCALES = "{i}.router_scale", "{i}.expert_scales"
EXPERTS_NORM, POST_EXPERTS_NORM, POST_DENSE_NORM = "{i}.experts_norm", "{i}.post_experts_norm", "{i}.post_dense_norm"
# Each layer's own embedding of the token.
LAYER_EMBEDDING, LAYER_PROJECTION, LAYER_PROJECTION_NORM = (
    "layer_embedding",
    "layer_projection",
    "layer_projection_norm",
)
LAYER_INPUT_GATE, LAYER_INPUT_OUT, LAYER_INPUT_NORM = "{i}.input.gate", "{i}.input.out", "{i}.input.norm"
LAYER_SCALE = "{i}.scale"

Shapes = dict[str, tuple[int, ...]]


def module(name: str, *shape: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})
