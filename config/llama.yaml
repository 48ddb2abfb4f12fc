# LLaMA 1 for lit-llama: 13 to 131 GB each to download, and as much again for each result.
models:
  llama:
    source: hf://huggyllama/llama-{size}
    sizes: [7b, 13b, 30b, 65b]
    to: lit-llama
    dtypes: [native]  # float32 holds LLaMA 1's eps exactly, at twice the size
