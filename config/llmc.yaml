# llm.c's starter checkpoints, and your own, for transformers. They get GPT-2's tokenizer.
models:
  llmc-gpt2-124M:
    source: hf://datasets/karpathy/llmc-starter-pack/gpt2_124M.bin
    to: hf
  llmc-gpt2-124M-bf16:
    source: hf://datasets/karpathy/llmc-starter-pack/gpt2_124M_bf16.bin
    to: hf
  # my-run:
  #   source: log124M/model_00018865.bin
  #   to: hf
