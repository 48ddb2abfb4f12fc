"""The canonical modules. `{i}` is the layer and `{e}` the expert. A matrix is [out, in]."""

EMBEDDING, POSITIONS, FINAL_NORM, HEAD = "embedding", "positions", "final_norm", "head"
ATTENTION_NORM, POST_ATTENTION_NORM = "{i}.attention_norm", "{i}.post_attention_norm"
MLP_NORM, POST_MLP_NORM = "{i}.mlp_norm", "{i}.post_mlp_norm"
# The rows of Q and K are in the order in which transformers' class for the architecture takes them.
Q, K, V, OUT, Q_NORM, K_NORM = "{i}.q", "{i}.k", "{i}.v", "{i}.out", "{i}.q_norm", "{i}.k_norm"
GATE, UP, DOWN = "{i}.gate", "{i}.up", "{i}.down"
ROUTER = "{i}.router"
EXPERT_GATE, EXPERT_UP, EXPERT_DOWN = "{i}.experts.{e}.gate", "{i}.experts.{e}.up", "{i}.experts.{e}.down"

Shapes = dict[str, tuple[int, ...]]


def module(name: str, *shape: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})
