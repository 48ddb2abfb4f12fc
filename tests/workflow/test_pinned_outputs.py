"""The workflow keeps weights across an upgrade unless their pin changes, so the pins must say what the engine writes.

If a change is meant to alter the bytes, pin them again:  REPIN=1 pytest tests/workflow/test_pinned_outputs.py
"""

import json
import os
from contextlib import suppress

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from support.models import save_tiny

from ckptflow import RefusalError
from ckptflow.formats import FORMATS
from ckptflow.records.documents import write_record
from ckptflow.records.manifest import read_manifest
from ckptflow.records.settings import Overrides, Target
from ckptflow.sources import parse_address
from ckptflow.stages.download import download
from ckptflow.stages.load import load
from ckptflow.stages.remap import remap
from ckptflow.stages.save import save
from ckptflow.workflow.recipes import PINNED_OUTPUTS
from ckptflow.workflow.state import digest

# Between them they have each float dtype, rows wide enough for every quantisation, and transposed and fused tensors.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64, "num_hidden_layers": 1}
MODELS = [
    ("llama", torch.bfloat16, WIDE | {"rope_theta": 10000.0, "rms_norm_eps": 1e-6}),
    ("gpt2", torch.float32, {}),
    ("codegen", torch.float16, {}),
]


def fixed_model(folder, model_type, dtype, settings):
    """With whole multiples of a power of two for weights, which no library's version or processor can change."""
    weights = save_tiny(folder, model_type, dtype, **settings) / "model.safetensors"
    random, tensors = np.random.RandomState(0), {}
    for name, tensor in sorted(load_file(weights).items()):
        steps = random.randint(-(2**20), 2**20, tensor.shape) // random.randint(1, 9, tensor.shape)
        tensors[name] = torch.from_numpy(steps / 2**22).to(dtype)
    save_file(tensors, weights, {"format": "pt"})
    return load(download(parse_address(str(folder))), Overrides())


def test_the_pins_are_what_the_engine_writes(tmp_path):
    indexes = [fixed_model(tmp_path / model[0], *model) for model in MODELS]
    found = {}
    for format in FORMATS.values():
        for dtype in ("native", *format.dtypes):
            written = []
            for n, index in enumerate(indexes):
                with suppress(RefusalError):
                    plan, folder = remap(index, Target(format.name, dtype)), tmp_path / format.name / dtype / str(n)
                    save(index, plan, folder)
                    written.append([read_manifest(folder).files[file.name] for file in plan.weights])
            assert written, f"no model here converts to {format.name} in {dtype}"
            found[f"{format.name}/{dtype}"] = digest(written)
    if os.environ.get("REPIN"):
        write_record(PINNED_OUTPUTS, found)
    assert json.loads(PINNED_OUTPUTS.read_text()) == found, __doc__
