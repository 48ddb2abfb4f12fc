"""LitGPT itself runs each architecture that we write for it, and each comes back to transformers."""

import subprocess
from pathlib import Path

import pytest
import torch
from support.architectures import FLOAT32_NOISE, rows
from support.models import hf_logits, save_tiny
from support.programs import require
from support.routes import convert, index_of

from ckptflow.formats import FORMATS
from ckptflow.stages.remap import obstacles

ROWS = {name: row for name, row in rows().items() if row.model_type in FORMATS["litgpt"].architectures}
TOKENS = list(range(3, 300, 7))
RUN = f"""
import sys, torch, litgpt
from pathlib import Path
for folder in map(Path, sys.argv[1:]):
    model = litgpt.GPT(litgpt.Config.from_checkpoint(folder)).eval()
    model.load_state_dict(torch.load(folder / "lit_model.pth"))
    torch.save(model(torch.tensor([{TOKENS}]))[0].detach(), folder.with_name("logits.pt"))
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """A folder for each row that is not refused, with its source, our result and LitGPT's logits."""
    roots = {}
    for name, row in ROWS.items():
        source = save_tiny((root := tmp_path_factory.mktemp("litgpt")) / "source", row.model_type, **row.settings)
        if not obstacles("litgpt", index_of(source).model):
            roots[name] = root
            assert convert(source, "litgpt", root / "there").verification.function
    python = Path(require("litgpt")).resolve().parent / "python"
    subprocess.run([python, "-P", "-c", RUN, *(root / "there" for root in roots.values())], check=True)
    return roots


@pytest.mark.parametrize("architecture", FORMATS["litgpt"].architectures)
def test_litgpt_gives_transformers_logits_and_the_way_back_too(ran, architecture):
    roots = [root for name, root in ran.items() if ROWS[name].model_type == architecture]
    assert roots
    for root in roots:
        expected, back = hf_logits(root / "source", TOKENS), convert(root / "there", "hf", root / "back").folder
        for found in (torch.load(root / "logits.pt"), hf_logits(back, TOKENS)):
            assert (found - expected).abs().max() <= FLOAT32_NOISE * expected.abs().max()
