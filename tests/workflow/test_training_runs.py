"""A glob as a source: one model for each checkpoint, while a trainer adds and deletes them."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.project import Project, flip_bit

from ckptflow import InputError
from ckptflow.workflow.training_runs import check_small_files

SHARD = "pytorch_model-00002-of-00002.bin"
DELETE_DURING_THE_RUN = """
import shutil, sys
if sys.orig_argv[1].endswith("save.py") and "checkpoint-400" in sys.orig_argv[2]:
    shutil.rmtree("run/checkpoint-400")
"""


def test_a_run_is_followed_as_the_trainer_works(tmp_path):
    project = Project(tmp_path / "project").configure(pirate={"source": "run/checkpoint-*", "to": "hf"})
    assert "run/checkpoint-*: nothing matches" in project.run(succeeds=False)

    project.with_llama("run/checkpoint-50")
    os.truncate(project.with_llama("run/checkpoint-100") / SHARD, 30_000)
    (project.with_llama("run/checkpoint-200") / SHARD).unlink()
    (project.folder / "run/checkpoint-250").mkdir()
    (project.with_llama("run/checkpoint-300") / "tokenizer.model").unlink()
    shutil.copy(project.folder / "run/checkpoint-50/tokenizer.model", project.folder / "run/checkpoint-250")
    assert project.jobs()["save"] == 1
    for step in (100, 200, 250, 300):
        assert f"pirate-checkpoint-{step}: left for the next run" in project.output
    first = project.stats("*.safetensors")
    assert list(first) == ["pirate-checkpoint-50/hf/native/model.safetensors"]

    shutil.rmtree(project.folder / "run")
    project.with_llama("run/checkpoint-100")
    project.with_llama("run/checkpoint-400")
    output = project.with_site_code(DELETE_DURING_THE_RUN).run(brief=True)
    assert "pirate-checkpoint-400: deleted before it was converted" in output
    assert first.items() < project.stats("*.safetensors").items()
    assert "pirate: a training run of 2 checkpoints" in project.report()

    shutil.rmtree(project.folder / "run")
    assert not project.jobs()
    assert len(project.stats("*.safetensors")) == 2 and "pirate-checkpoint-50" in project.report()


def test_a_run_of_adapters_needs_its_base(tmp_path):
    project = Project(tmp_path)
    project.with_llama("base")
    (adapter := tmp_path / "run/checkpoint-10").mkdir(parents=True)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "base_model_name_or_path": "./elsewhere"}
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"target_modules": ["q_proj"]}))
    name, shapes = "base_model.model.model.layers.{}.self_attn.q_proj.lora_{}.weight", {"A": (2, 32), "B": (32, 2)}
    factors = {name.format(layer, factor): torch.ones(shapes[factor]) for layer in (0, 1) for factor in shapes}
    save_file(factors, adapter / "adapter_model.safetensors")
    model = {"source": "run/*", "to": {"hf": "float32"}}
    assert "the adapter's base, ./elsewhere, cannot be found" in project.configure(m=model).run(succeeds=False)

    project.configure(m=model | {"base": "base"}).run()
    merged = load_file(project.results / "m-checkpoint-10/hf/float32/model.safetensors")
    assert merged["model.layers.0.self_attn.q_proj.weight"].mean() == pytest.approx(4, abs=0.1)
    flip_bit(tmp_path / "base" / SHARD, 30_000)
    assert "rule save" in project.run("--dry-run")


@pytest.mark.parametrize(("name", "content"), [("tokenizer.json", '{"model": {"a": 1'), ("merges.txt", "")])
def test_a_small_file_that_is_cut_short_shows_an_unfinished_checkpoint(tmp_path, name, content):
    (tmp_path / "config.json").write_text("{}\r\n")
    check_small_files([tmp_path / "config.json"], tmp_path, None)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}: is cut short"):
        check_small_files([tmp_path / name], tmp_path, None)
