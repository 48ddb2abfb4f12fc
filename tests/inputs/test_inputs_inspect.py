import cProfile
import json
import pstats
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file
from support.models import GOLDEN

import ckptflow
from ckptflow.cli import main


def run(*arguments):
    return CliRunner().invoke(main, ["inspect", *map(str, arguments)])


def test_json_tells_what_a_conversion_then_does(clean, tmp_path):
    found = json.loads(run(clean("tied"), "--json").stdout)
    count = sum(tensor.numel() for tensor in load_file(clean("tied") / "model.safetensors").values())
    assert (found["format"], found["family"], found["parameters"]) == ("hf", "llama", {"float32": count})
    assert found["hyperparameters"].items() >= {"width": 96, "heads": 6, "kv_heads": 2, "tied": True}.items()
    assert found["tokenizer"] == {"kind": "tokenizer.json", "size": 301, "bos": 299, "stops": [300], "pad": None}
    assert "the model is of the llama family" in found["targets"]["llmc"]["reason"]
    assert found["targets"]["hf"] == {"bytes": 4 * count, "reason": None}
    written = torch.load(ckptflow.convert(clean("tied"), "lit-llama", tmp_path, verify="none").folder / "lit-llama.pth")
    assert found["targets"]["lit-llama"]["bytes"] == sum(tensor.nbytes for tensor in written.values())


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (lambda f: None, 0, "format hf family llama model vocab 301, width 96"),
        (lambda f: f.update({"model.norm.weight": torch.full([96], torch.nan).half()}), 0, "float32, 96 float16"),
        (lambda f: f.remove("tokenizer.json"), 0, "gguf no: gguf needs a tokenizer"),
        (lambda f: f.config(hidden_act="gelu"), 0, "lit-llama no: hidden_act is gelu"),
        (lambda f: f.config(model_type="bert"), 0, "tokenizer kind tokenizer.json"),
        (lambda f: f.write("model.safetensors", ""), 2, "model.safetensors: the file is empty"),
    ],
)
def test_text(copy_of, change, status, words):
    change(folder := copy_of("llama"))
    result = run(folder.path)
    assert result.exit_code == status
    assert words in " ".join(result.output.split())


def test_no_heavy_library_is_imported(clean, tmp_path):
    gguf = ckptflow.convert(clean("gpt2"), "gguf", tmp_path, verify="none").folder
    code = "import ckptflow, sys; [*map(ckptflow.inspect, sys.argv[1:])]; print(*sys.modules)"
    sources = [clean("tied"), GOLDEN / "llama/hf", GOLDEN / "llmc/gpt2_bf16.bin", gguf]
    modules = subprocess.check_output([sys.executable, "-c", code, *sources], text=True).split()
    assert {"numpy", "torch", "transformers"} & set(modules) == set()


@pytest.mark.parametrize("whole", ["model.safetensors", "pytorch_model.bin"])
def test_ten_times_the_tensors_take_ten_times_the_calls(copy_of, whole):
    folder = copy_of("tied")
    ends = {name: tensor for name, tensor in folder.tensors.items() if "layers" not in name}
    layer = {name: tensor for name, tensor in folder.tensors.items() if "layers.0." in name}

    def calls(layers):
        folder.tensors = ends | {k.replace(".0.", f".{n}."): t.clone() for n in range(layers) for k, t in layer.items()}
        folder.shard(whole)
        folder.config(num_hidden_layers=layers)
        with cProfile.Profile() as profile:
            ckptflow.inspect(folder.path)
        return pstats.Stats(profile).total_calls

    calls(1)  # imports and caches
    many, few = calls(60), calls(6)
    assert many < 11 * few
