# Salesforce's CodeGen as plain GPT-J. `-nl` and `-mono` convert the same way.
models:
  codegen-multi:
    source: hf://Salesforce/codegen-{size}-multi
    sizes: [350M, 2B, 6B, 16B]
    to: gptj
