"""Configs as people write them."""

import cProfile
import json
import pstats
import shutil

import pytest
import yaml
from snakemake.common.configfile import load_configfile
from support.models import ROOT

from ckptflow import CkptflowError
from ckptflow.records.settings import Overrides
from ckptflow.stages.options import parse_target
from ckptflow.workflow.config import read_matrix
from ckptflow.workflow.recipes import result_recipe


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, name="my.yaml"):
        (path := tmp_path / name).write_bytes(text.encode())
        return read_matrix(load_configfile(path), [path])

    return read


def model(settings, name="m"):
    return f"models:\n  {name}: {{{settings}}}\n"


CLEAN = model("source: hf://org/repo, to: [lit-llama], dtypes: [float16]")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
        "\ufeff" + json.dumps(yaml.safe_load(CLEAN), indent=2).replace("\n", "\r\n"),
        model("source: 'https://huggingface.co/org/repo', to: Lit-LLaMA, dtypes: fp16"),
        model("source: 'https://huggingface.co/org/repo/tree/main', to: 'lit_llama,', dtypes: [half, torch.float16]"),
        model("source: hf://org/repo, to: {lit-llama: FP16}, overrides: , tokenizer: , sizes: ") + "verify: Full",
    ],
)
def test_spellings_give_the_clean_matrix(read, text):
    assert read(text) == read(CLEAN)


def test_a_bare_repo_is_on_the_hub_unless_it_is_a_folder(read, tmp_path):
    assert read(model("source: org/repo, to: hf")).models["m"].source.kind == "hub"
    (tmp_path / "org/repo").mkdir(parents=True)
    assert read(model("source: org/repo, to: hf")).models["m"].source.kind == "local"


def test_numbers_keep_their_spelling(read):
    matrix = read(model("source: 'hf://o/r-{size}', sizes: [7, 1.10, 1.1b, 350M, 010], revision: 0123, to: hf", 2024))
    assert {name: found.source.location for name, found in matrix.models.items()} == {
        f"2024-{size}": f"o/r-{size}" for size in ("7", "1.10", "1.1b", "350M", "010")
    }
    assert matrix.models["2024-7"].source.revision == "0123"


def test_merged_keys_keep_their_spelling(read):
    matrix = read("models:\n  a: &a {source: 'hf://o/r{size}', sizes: 1.10, revision: 0123, to: hf}\n  b: {<<: *a}")
    assert matrix.models["b-1.10"].source == matrix.models["a-1.10"].source


def test_ten_times_the_models_cost_ten_times_the_work(read):
    def calls(count):
        entries = (f"  m{n}: {{source: a{n}, to: [hf, gguf], upload: 'me/{{model}}-{{format}}'}}" for n in range(count))
        with cProfile.Profile() as profile:
            assert len(read("\n".join(["models:", *entries])).results) == 2 * count
        return pstats.Stats(profile).total_calls

    assert calls(300) < 11 * calls(30)


def test_only_size_is_a_placeholder_in_a_path(read, tmp_path):
    assert read(model("source: './a {b} $c', to: hf")).models["m"].source.location == str(tmp_path / "a {b} $c")


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("run [1]/checkpoint-*", ["m-checkpoint-100", "m-checkpoint-20"]),
        ("run [1]/checkpoint-??/", ["m-checkpoint-20"]),
        ("*/checkpoint-1*/model.bin", ["m-run__1_-checkpoint-100"]),
        ("run [1]/checkpoint-100/*.bin", ["m-model"]),
        ("run [1]", ["m"]),
        ("https://example.org/a.bin?key=*", ["m"]),
    ],
)
def test_a_glob_makes_a_model_of_each_match(read, tmp_path, pattern, names):
    for step in (20, 100):
        (folder := tmp_path / f"run [1]/checkpoint-{step}").mkdir(parents=True)
        (folder / "model.bin").touch()
    matrix = read(model(f"source: '{pattern}', to: gguf, upload: 'me/{{model}}'"))
    assert list(matrix.models) == names
    assert [(result.target.name, result.repo) for result in matrix.results.values()] == [(n, f"me/{n}") for n in names]


def test_a_setting_reaches_only_the_results_that_it_shapes(read, tmp_path):
    matrix = read(
        model(
            "source: 'a{size}', sizes: 7b, base: 'hf://o/r-{size}', imatrix: '{size}.gguf', text: t.txt, "
            "card: {base_model: 'o/r-{size}'}, to: {gguf: [q4_0, float16], hf: native}"
        )
    )
    found = matrix.models["m-7b"]
    assert (found.base.location, found.text, found.card) == (
        "o/r-7b",
        str(tmp_path / "t.txt"),
        {"base_model": "o/r-7b"},
    )
    assert [(each.target.imatrix, each.target.name, each.target.split) for each in matrix.results.values()] == [
        (None, "m-7b", False),
        (str(tmp_path / "7b.gguf"), "m-7b", False),
        (None, None, False),
    ]


def test_an_imatrix_counts_by_its_content(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in {"a": "one", "moved": "one", "b": "two"}.items():
        (tmp_path / name).write_text(content)
    a, moved, b = (
        result_recipe(Overrides(), parse_target("gguf", "q4_0", imatrix=name)) for name in ("a", "moved", "b")
    )
    assert a == moved != b


def test_gguf_results_may_share_a_repo(read):
    (shared,) = read(model("source: a, to: gguf, dtypes: [q8_0, q4_0], upload: me/m")).repos.values()
    assert [(result.key, result.private) for result in shared] == [("m/gguf/q4_0", True), ("m/gguf/q8_0", True)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  m: {source: a, to: hf}", "unknown key 'model'; did you mean 'models'"),
        (model("sorce: a, to: hf"), "models.m: unknown key 'sorce'; did you mean 'source'"),
        (model("source: a"), "'to' is a required"),
        (model("source: a, to: ','"), "`to` names no format"),
        (model("source: 'none-*', to: ggfu"), "did you mean 'gguf'"),
        (model("source: a, to: hf, card: mit"), "models.m.card: expected a mapping"),
        (model("source: a, to: []"), "models.m.to: expected a format"),
        (model("source: a, to: [{hf: [float32]}]"), "make `to` a mapping"),
        (model("source: a, to: ggfu"), "did you mean 'gguf'"),
        (model("source: a, to: hf, dtypes: bflot16"), "did you mean 'bfloat16'"),
        (model("source: a, to: hf, overrides: {head: 3}"), "did you mean 'heads'"),
        (model("source: a, to: hf, overrides: {heads: many}"), "heads"),
        (model("source: a, to: hf") + "verify: ful", "did you mean 'full'"),
        (model("source: a, to: hf") + "verify: no", "expected full, tensors or none"),
        (model("source: a, to: [hf, gguf], dtypes: q8_0"), r"hf cannot hold q8_0.*to: \{hf: \[bfloat16\]"),
        (model("source: a, to: {hf: float32}, dtypes: float16"), "`dtypes` would be ignored"),
        (model("source: a, to: llmc, dtypes: float16"), "llmc cannot hold float16"),
        (model("source: a, to: hf") + "  m: {source: b, to: hf}", "line 3: duplicate model name 'm'"),
        (model("source: 'a{size}', sizes: 7b, to: hf") + "  M-7B: {source: b, to: hf}", "duplicate model name"),
        (model("source: a, to: hf, to: gguf"), "duplicate key 'to'"),
        (model("source: 'a-{size}', to: hf"), "no `sizes`"),
        (model("source: a, sizes: [1, 2], to: hf"), "all would be the same model"),
        (model("source: a, to: hf", "../up"), "cannot name a folder inside results/"),
        (model("source: a, to: hf", "/tmp"), "cannot name a folder inside results/"),
        (model("source: 'a{size}', sizes: [/../..], to: hf"), "cannot name a folder inside results/"),
        (model("source: a, to: hf, dtypes: [float32, float16], upload: me/m"), "would overwrite each other in me/m"),
        (model("source: a, to: [hf, gguf], upload: me/m"), "would overwrite each other"),
        (model("source: a, to: hf, upload: 'me/{dtyp}'"), "did you mean 'dtype'"),
        ("models:\n", "expected a mapping from each model's name"),
    ],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(CkptflowError, match=f"my.yaml.*{message}"):
        read(text)


@pytest.mark.parametrize("name", ["config", "starter", "gpt2", "llama", "codegen", "llmc"])
def test_shipped_configs_are_valid(tmp_path, name):
    path = shutil.copy(ROOT / f"config/{name}.yaml", tmp_path / "my.yaml")
    assert read_matrix(load_configfile(path), [path]).results
