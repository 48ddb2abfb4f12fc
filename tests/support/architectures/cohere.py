from support.architectures import Tiny

COHERE2 = {"num_hidden_layers": 4, "sliding_window": 9, "sliding_window_pattern": 3, "logit_scale": 0.3}
ROWS = {"cohere2": Tiny("cohere2", COHERE2)}
