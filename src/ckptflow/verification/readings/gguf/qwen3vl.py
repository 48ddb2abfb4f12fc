"""llama.cpp's `qwen3vl`, which is `qwen3` as long as it is given only text."""

from ckptflow.verification.errors import MismatchError
from ckptflow.verification.readings.base import Reading
from ckptflow.verification.readings.gguf import qwen3
from ckptflow.verification.readings.gguf.model import GgufModel

# With the sections of every published Qwen3-VL, llama.cpp leaves two pairs unturned that are slower than this.
_SLOW_PAIRS = 1e-6


def expect_pairs_to_turn(model: GgufModel, slowest: float = 0.0) -> None:
    """RoPE's pairs follow three axes in turn, on which text has one position. A pair that no section covers stays."""
    sections = model.key("rope.dimension_sections", list)
    if len(sections) != 4 or not any(sections[:3]):
        raise MismatchError(f"rope.dimension_sections is {sections}, which llama.cpp refuses")
    pairs, base = model.key("rope.dimension_count", int, model.head_size) // 2, model.rope(partial=True)["rope_theta"]
    for pair in range(pairs):
        turn, axis = divmod(pair % sum(sections), 3)
        if turn >= sections[axis] and base ** (-pair / pairs) > slowest:
            raise MismatchError(f"rope.dimension_sections is {sections}, so llama.cpp would not turn pair {pair}")


def leave_out_vision(model: GgufModel) -> None:
    model.ignore("n_deepstack_layers")
    expect_pairs_to_turn(model, _SLOW_PAIRS)


def read(model: GgufModel) -> Reading:
    leave_out_vision(model)
    return qwen3.read(model)
