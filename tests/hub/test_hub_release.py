"""One config publishes a fine-tune as a GGUF repo, an MLX repo and an FP8 repo, on a loopback Hub."""

import json

import pytest
import yaml
from support.fake_hub import FakeHub
from support.models import save_tiny
from support.project import Project

import ckptflow

pytestmark = pytest.mark.slow

LABELS = ("Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")
CARD = {"tags": ["pirate"]}


def test_one_config_makes_a_release(tmp_path):
    with FakeHub() as hub:
        project = Project(tmp_path / "project", env=hub.env | {"HF_HOME": str(tmp_path / "cache")})
        source = save_tiny(
            project.folder / "final", hidden_size=256, intermediate_size=512, num_attention_heads=8, head_dim=32
        )
        (source / "README.md").write_text("---\nlicense: mit\nbase_model: org/base\n---\n")
        (source / "LICENSE").write_text("Terms")
        targets = {"gguf": [label.lower() for label in LABELS], "mlx": ["4bit"], "hf": ["fp8"]}
        model = {"source": "final", "to": targets, "card": CARD, "upload": "tester/{model}-{format}"}
        project.configure("full", pirate=model).run("--cores", "2", "upload_all")

    lines = {
        "gguf": "llama-cli -hf tester/pirate-gguf:Q4_K_M",
        "mlx": "--model tester/pirate-mlx",
        "hf": "from_pretrained",
    }
    for format, library in (("gguf", "gguf"), ("mlx", "mlx"), ("hf", "transformers")):
        repo = hub.repos[f"tester/pirate-{format}"]
        _, front_matter, body = repo.files["README.md"].decode().split("---\n", 2)
        metadata = yaml.safe_load(front_matter)
        assert metadata.pop("tags")[0] == "pirate"
        assert metadata == {
            "base_model": "org/base",
            "base_model_relation": "finetune",
            "library_name": library,
            "license": "mit",
            "pipeline_tag": "text-generation",
        }
        rows = [line.split(" | ") for line in body.splitlines() if line.startswith("| [")]
        assert [row[1] for row in rows] == {"gguf": list(LABELS), "mlx": ["4bit"], "hf": ["fp8"]}[format]
        assert all(float(row[4]) > 0 for row in rows)
        assert lines[format] in body
        assert "user: {prompt}" in body
        assert (len(repo.commits), repo.files["LICENSE"]) == (1, b"Terms")
        assert not [name for name, data in repo.files.items() if str(tmp_path).encode() in data]
    assert "quantization_config" in json.loads(hub.repos["tester/pirate-hf"].files["config.json"])

    alone = ckptflow.convert(source, "gguf", tmp_path / "alone", dtype="q8_0", name="pirate", card=CARD, verify="none")
    assert (alone.folder / "model.gguf").read_bytes() == hub.repos["tester/pirate-gguf"].files["pirate-Q8_0.gguf"]
