# GPT-2 for llm.c, transformers and llama.cpp.
models:
  gpt2:
    source: hf://openai-community/gpt2
    to: {llmc: [float32, bfloat16], hf: [bfloat16]}
  distilgpt2:
    source: hf://distilbert/distilgpt2
    to: {llmc: [float32], gguf: [q8_0]}
  # The larger sizes, 1.5 to 6.4 GB each:
  # gpt2-more:
  #   source: hf://openai-community/gpt2-{size}
  #   sizes: [medium, large, xl]
  #   to: {llmc: [float32, bfloat16]}
