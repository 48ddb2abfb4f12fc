from support.architectures import Tiny

LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.25, 1.5, 2.0, 2.5],
    "long_factor": [1.2, 2.0, 3.5, 5.0, 9.0, 17.0],
}
ROWS = {
    "phi3": Tiny("phi3"),
    # The texts are longer than the original context, and llama.cpp's context with them.
    "phi3, longrope": Tiny(
        "phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 20, "tie_word_embeddings": True}
    ),
}
