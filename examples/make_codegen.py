"""Writes examples/codegen: a tiny CodeGen with random weights, saved as the real ones are."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.models import tiny_model
from support.tokenizers import write_byte_bpe

folder = Path(__file__).parent / "codegen"
model = tiny_model("codegen", n_embd=48, n_head=4, n_positions=128)
model.config.save_pretrained(folder)
torch.save(model.state_dict(), folder / "pytorch_model.bin")
write_byte_bpe(folder, model.config.vocab_size)
