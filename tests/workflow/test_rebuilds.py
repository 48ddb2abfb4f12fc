"""Only what changed is rebuilt. Starting Snakemake is costly, so each run here answers several questions."""

import json
import os
import shutil

import pytest
from support.models import GOLDEN, ROOT, edit_json, folder_bytes
from support.project import Project, copy_of_checkout, flip_bit

LLAMA = {"source": "llama", "to": "lit-llama"}
RECHECK = {"verify": 1, "publish": 1}
ONE_BUILD = {"remap": 1, "save": 1, **RECHECK}
WHOLE_CHAIN = {"download": 1, "load": 1, **ONE_BUILD}
LOG_OPENED_FILES = """
import os, sys
log = os.open("opened.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
program = os.path.basename(sys.orig_argv[1])
sys.addaudithook(lambda event, details: event == "open" and os.write(log, f"{program} {details[0]}\\n".encode()))
"""


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    project.with_llama()
    return project.configure(m=LLAMA)


def manifest(project, key):
    return json.loads((project.results / key / "manifest.json").read_text())


def test_only_what_is_new_or_has_other_content_is_built(project):
    source = shutil.copy(GOLDEN / "llmc/gpt2_fp32.bin", project.folder / "gpt-1.10.bin")
    opened = project.with_site_code(LOG_OPENED_FILES).folder / "opened.txt"

    def readers_of_weights():
        lines = opened.read_text().splitlines()
        opened.unlink()
        return {line.split()[0] for line in lines if line.endswith(("-00002.bin", ".pth", ".safetensors"))}

    assert project.jobs() == WHOLE_CHAIN
    assert "save.py" in (readers := readers_of_weights()) and "-m" not in readers, "Snakemake read a new source"
    first = project.stats("*.pth")

    gpt = {"source": "gpt-{size}.bin", "sizes": ["1.10"], "to": "hf"}
    project.configure(m=LLAMA | {"dtypes": ["native", "bf16"]}, gpt=gpt)
    assert project.jobs() == WHOLE_CHAIN | dict.fromkeys(ONE_BUILD, 2)
    assert first.items() < project.stats("*.pth").items()
    assert len(project.weights_on_disk("lit-llama.pth")) == 2

    whole, _ = project.stats(), readers_of_weights()
    (project.folder / "my.yaml").write_bytes(
        b"\xef\xbb\xbfverify: None\r\nmodels:\r\n"
        b"  gpt: {to: [HF], sizes: [1.10], source: './gpt-{size}.bin', upload: 'me/gpt-{size}', card: {tags: a}}\r\n"
        b"  m:\r\n    to: {Lit-LLaMA: [torch.bfloat16, native]}\r\n    source: llama/\r\n    max_shard_size: 1MB\r\n"
    )
    assert "Nothing to be done" in project.run("--cores", "1", "convert_all")
    assert project.stats() == whole
    assert not readers_of_weights()

    for path in (project.folder / "llama").iterdir():
        os.utime(path)
    flip_bit(source, 2000)
    os.utime(source, (1, 1))
    shutil.rmtree(project.folder / ".snakemake")
    assert project.jobs() == WHOLE_CHAIN
    assert {name.partition("/")[0] for name, _ in project.stats().items() - whole.items()} == {
        "gpt-1.10",
        "report.html",
    }


def test_each_setting_rebuilds_only_what_it_shapes(project):
    model = {"source": "llama", "to": ["gguf", "hf"]}
    project.configure(m=model).run()
    before = project.stats("*.safetensors")
    assert list(project.stats("*.gguf")) == ["m/gguf/native/model.gguf"]

    assert project.configure(m=model | {"card": {"license": "mit"}, "text": "only for full"}).jobs() == ONE_BUILD
    assert project.stats("*.safetensors") == before
    assert manifest(project, "m/gguf/native")["target"]["card"] == {"license": "mit"}

    edit_json(project.folder / "llama/tokenizer_config.json", model_max_length=77)
    project.configure(m=model | {"max_shard_size": "60kB"}).run()
    assert "77" in (project.results / "m/hf/native/tokenizer_config.json").read_text()
    assert len(project.stats("*.safetensors")) > 1 and len(project.stats("*.gguf")) > 1
    assert not {"model.gguf", "model.safetensors"} & {path.name for path in project.results.rglob("*")}


def test_an_upgrade_writes_weights_only_if_the_plan_or_the_engine_changed(project, tmp_path):
    package = copy_of_checkout(tmp_path / "checkout") / "src/ckptflow"
    project = Project(project.folder, tmp_path / "checkout").configure(m=LLAMA | {"to": ["lit-llama", "hf", "meta"]})
    project.run()
    weights = project.stats("*.pth") | project.stats("*.safetensors")

    def rewritten():
        now = project.stats("*.pth") | project.stats("*.safetensors")
        return {name.split("/")[1] for name, _ in now.items() - weights.items()}

    def verifications():
        """Each holds its job's time, so none is ever made twice."""
        return {path.read_bytes() for path in project.folder.glob(".ckptflow/builds/*/*/*/*/*/none-*.json")}

    verified = verifications()
    (project.folder / "llama").rename(project.folder / "moved")
    project.configure(m={"source": "moved", "to": ["lit-llama", "hf", "meta"]})
    (package / "version.py").write_text('__version__ = "99.0"\n')
    with (package / "engine/run.py").open("a") as file:
        file.write("# a comment\n")
    assert project.jobs()["remap"] == 3
    assert not rewritten() and len(verified) == 3 and verifications() == verified
    assert manifest(project, "m/hf/native")["tools"]["ckptflow"] == "99.0"

    edit_json(package / "workflow/pinned_outputs.json", **{"meta/native": "another engine"})
    with (package / "stages/remap.py").open("a") as file:
        file.write(
            "\n_remap = remap\n"
            "def remap(index, target):\n"
            "    plan = _remap(index, target)\n"
            "    plan.files.update({'NEW': b'x'} if target.format == 'hf' else {})\n"
            "    return plan\n"
        )
    project.run()
    assert rewritten() == {"hf", "meta"}


def test_a_new_level_or_text_verifies_what_is_there(project):
    project.run()
    weights = project.stats("*.pth")
    (project.folder / "sample.txt").write_text("The tide came in over the flats, and the birds rose all at once. " * 3)
    assert project.configure("full", m=LLAMA | {"text": "sample.txt"}).jobs() == RECHECK
    assert project.stats("*.pth") == weights
    assert manifest(project, "m/lit-llama/native")["verification"] == "full"
    assert "tokens of your text" in project.report() and "Size against quality lost" in project.report()
    assert "progress: 100%" in next(project.folder.glob("logs/m/*/*/verify.*.log")).read_text()

    (project.folder / "sample.txt").write_text("Another text.")
    planned = project.run("--dry-run")
    assert "rule verify" in planned and "rule save" not in planned


def test_damaged_results_are_restored(project):
    project.configure(m=LLAMA | {"to": ["lit-llama", "hf", "meta"], "dtypes": ["native", "float32"]}).run()
    whole, folder = folder_bytes(project.results, without=["report.html"]), project.results / "m"
    (folder / "lit-llama/native/tokenizer.model").unlink()
    os.truncate(folder / "lit-llama/float32/lit-llama.pth", 1000)
    flip_bit(folder / "hf/native/model.safetensors", -1)
    (folder / "hf/float32/manifest.json").write_text("{")
    shutil.rmtree(folder / "meta/native")
    os.utime(folder / "meta/float32/params.json")
    edit_json(folder / "meta/float32/manifest.json", verification="full")
    untouched = project.stats("*.pth")["m/meta/float32/consolidated.00.pth"]
    assert project.jobs() == {"save": 6, "verify": 6, "publish": 6}
    assert folder_bytes(project.results, without=["report.html"]) == whole
    assert project.stats("*.pth")["m/meta/float32/consolidated.00.pth"] == untouched


def test_a_working_directory_of_the_first_release_carries_on(project):
    """That release had other records, and no job whose output was the manifest."""
    result, records = project.results / "m/hf/native", project.folder / ".ckptflow/builds/m/hf/native"
    left_by_a_kill = project.folder / ".ckptflow/staging/m/hf/native"
    old_records = (records / f"{name}.json" for name in ("plan", "saved", "recipe", "verification"))
    for path in (result / "model.safetensors", left_by_a_kill / "model.safetensors", *old_records):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    shutil.copy(ROOT / "tests/cli/released/hf.json", result / "manifest.json")
    (records / "owned.json").write_text('["manifest.json", "model.safetensors"]')
    assert project.configure(m={"source": "llama", "to": "hf"}).jobs() == WHOLE_CHAIN
    assert project.weights_on_disk("model.safetensors") == ["results/m/hf/native/model.safetensors"]
    assert (result / "model.safetensors").stat().st_size > 100_000 and not (records / "saved.json").exists()


def test_a_project_that_has_moved_keeps_its_results_and_can_rebuild_them(project, tmp_path):
    project.run()
    moved = Project(project.folder.rename(tmp_path / "it's {a} [$new] plàce"))
    weights, before = moved.stats("*.pth"), folder_bytes(moved.results / "m")
    assert not moved.jobs()
    assert moved.jobs("--forcerun", "save", "--cores", "2", "convert_all") == WHOLE_CHAIN
    assert moved.stats("*.pth") != weights and folder_bytes(moved.results / "m") == before
