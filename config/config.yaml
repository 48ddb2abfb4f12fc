# Tiny offline examples of three routes. `--configfile mine.yaml` runs other models instead.
models:
  tiny-llama:
    source: examples/golden/llama/hf
    to: lit-llama
    dtypes: [float32, bfloat16]
  tiny-codegen:
    source: examples/codegen
    to: gptj
    dtypes: [float32, float16]
  tiny-llmc:
    source: examples/golden/llmc/gpt2_fp32.bin
    to: hf
    dtypes: [float32, bfloat16]
verify: full
