from support.architectures import YARN, Tiny

_ROPES = {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": YARN["rope_theta"]}}
ROWS = {"olmo3": Tiny("olmo3", {"num_hidden_layers": 5, "sliding_window": 9, "rope_parameters": _ROPES})}
