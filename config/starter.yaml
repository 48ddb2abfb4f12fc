# Run with `ckptflow run ckptflow.yaml`. Results go to results/<model>[-<size>]/<format>/<dtype>/.
models:
  distilgpt2:
    # A file or folder, hf://ORG/REPO, an https URL, or a glob such as runs/pirate/checkpoint-*.
    source: hf://distilbert/distilgpt2

    # A format, a list of formats, or a map from each to its dtypes. `ckptflow convert --help` lists both.
    to: {hf: [bfloat16], gguf: [q8_0]}

    # dtypes: [native]           # for the formats to which `to` gives none
    # base: hf://ORG/REPO        # an adapter's base; default: the one that the adapter names
    # sizes: [7b, 13b]           # each fills {size} in `source`
    # revision: main             # pinned to a commit in ckptflow.lock; `ckptflow update` moves it
    # tokenizer: hf://ORG/REPO   # default: the source's own
    # overrides: {heads: 32}     # only what the source's files do not say
    # imatrix: my.imatrix.gguf   # from llama-imatrix; makes the smaller GGUF quantisations better
    # text: sample.txt           # measure what rounding costs on this text, not on the built-in passage
    # card: {license: apache-2.0, tags: [text-generation]}   # for the model card and the GGUF's metadata
    # upload: me/distilgpt2-{format}-{dtype}   # pushed by `ckptflow run ckptflow.yaml upload_all`

verify: full  # or tensors (stored values only), or none
