from support.architectures import Tiny

LFM2 = {"num_hidden_layers": 4, "full_attn_idxs": [2], "conv_L_cache": 5, "block_multiple_of": 14}
ROWS = {"lfm2": Tiny("lfm2", LFM2)}
