from support.architectures import WIDE_HEADS, Tiny

ROWS = {"smollm3": Tiny("smollm3", WIDE_HEADS | {"num_hidden_layers": 5})}
