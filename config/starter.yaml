# Run with `ckptflow run ckptflow.yaml`. Results go to results/<model>[-<size>]/<format>/<dtype>/.
models:
  distilgpt2:
    # A file or folder, hf://ORG/REPO, hf://datasets/ORG/REPO/FILE or an https URL.
    source: hf://distilbert/distilgpt2

    # hf, gptj, codegen, lit-llama, litgpt, meta, llmc or gguf; a list; or a map to each one's dtypes.
    to: {hf: [bfloat16], gguf: [q8_0]}

    # dtypes: [native]           # or float32, float16, bfloat16; for gguf also q8_0, q4_0
    # sizes: [7b, 13b]           # each fills {size} in `source`
    # revision: main             # pinned to a commit in ckptflow.lock; `ckptflow update` moves it
    # tokenizer: hf://ORG/REPO   # default: the source's own
    # overrides: {heads: 32}     # only what the source's files do not say
    # upload: me/distilgpt2-{format}-{dtype}   # pushed by `ckptflow run ckptflow.yaml upload_all`

verify: full  # or tensors (stored values only), or none
