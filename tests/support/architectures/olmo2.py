from support.architectures import Tiny

ROWS = {"olmo2": Tiny("olmo2", {"tie_word_embeddings": True, "rope_theta": 5e5})}
