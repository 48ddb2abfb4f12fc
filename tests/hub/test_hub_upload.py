import itertools
import json
import struct
from pathlib import Path

import pytest
import xxhash
import yaml
from markdown_it import MarkdownIt
from msgspec.structs import replace
from support.fake_hub import DROP, Repo

from ckptflow.errors import InputError, RefusalError, ResourceError
from ckptflow.records.checkpoint import Origin
from ckptflow.records.digests import identify
from ckptflow.records.documents import write_record
from ckptflow.records.manifest import Manifest
from ckptflow.records.settings import Overrides, Target
from ckptflow.stages.upload import Item, upload
from ckptflow.verification.record import Drift, Function, Record, Storage

pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning")  # from within the client

REPO = "tester/tiny"
COMMIT = "ab" * 20
SOURCE = Origin("hub", "hf://org/base", COMMIT, "mit")
PASSED = Record(
    passed=True,
    level="full",
    verdict="passed: same function",
    function=Function(1.25e-5, 1e-3, []),
    storage=Storage(3, 1200, {}),
    drift=Drift(4.5e-4, 0.99, 0.1, [], count=256, sample="passage"),
)
SINGLE = {"config.json": b"{}", "model.safetensors": b"weights"}
SHARDED = {"config.json": b"{}", "model.safetensors.index.json": b"{}", "model-1.safetensors": b"one"}


@pytest.fixture
def result(tmp_path):
    numbers = itertools.count()

    def make(files=SINGLE, format="hf", dtype="float16", record=PASSED, name="tiny", card=None, **fields):
        folder = tmp_path / f"result {next(numbers)}"
        folder.mkdir()
        for file, content in files.items():
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_bytes(content)
        identities = {file: identify(folder / file) for file in files}
        model, tools = {"family": "llama"}, {"ckptflow": "1.0"}
        manifest = Manifest(1, SOURCE, None, Target(format, dtype), Overrides(), model, tools, identities, [], "full")
        write_record(folder / "manifest.json", replace(manifest, **fields))
        write_record(folder.with_suffix(".json"), record)
        return Item(str(folder), str(folder.with_suffix(".json")), name, card or {})

    return make


def gguf_file(dtype):
    """A header with no tensors and one key."""
    file_type = {"q8_0": 7, "q4_0": 2, "q4_k_m": 15, "float16": 1, "bfloat16": 32, "native": 32}[dtype]
    return struct.pack("<4sIQQQ17sII7x", b"GGUF", 3, 0, 1, 17, b"general.file_type", 4, file_type)


@pytest.fixture
def gguf(result):
    def make(dtype, more=None, **options):
        return result({"model.gguf": gguf_file(dtype), **(more or {})}, "gguf", dtype, **options)

    return make


def card_of(hub):
    _, front_matter, body = hub.repos[REPO].files["README.md"].decode().split("---\n", 2)
    return yaml.safe_load(front_matter), body


def test_one_commit_holds_the_folder_and_a_card(hub, result):
    item = result(overrides=Overrides(heads=4), notes=["no chat template"])
    receipt = upload(REPO, [item])
    repo = hub.repos[REPO]
    assert [commit.sha for commit in repo.commits] == [receipt.commit]
    folder = {path.name: path.read_bytes() for path in Path(item.folder).iterdir()}
    assert repo.files == folder | {"README.md": repo.files["README.md"]}
    metadata, body = card_of(hub)
    assert (metadata["base_model"], metadata["license"]) == ("org/base", "mit")
    command = f"ckptflow convert hf://org/base@{COMMIT} --to hf --dtype float16 --verify full --set heads=4"
    for fact in (command, PASSED.verdict, "0.00045", "99.0%", "no chat template", "from_pretrained", REPO):
        assert fact in body


@pytest.mark.parametrize("private", [True, False])
def test_visibility_is_chosen_only_for_a_new_repo(hub, result, private):
    upload(REPO, [result()], **({} if private else {"private": False}))
    upload(REPO, [result(SHARDED)], private=not private)
    assert hub.repos[REPO].private == private


def test_an_unchanged_result_makes_no_commit_whatever_the_noise(hub, result):
    first = upload(REPO, [result()])
    assert upload(REPO, [result(record=replace(PASSED, function=Function(2e-5, 1e-3, [])))]) == first
    assert len(hub.repos[REPO].commits) == 1


def test_only_the_earlier_manifests_files_are_deleted(hub, result):
    upload(REPO, [result(SHARDED)])
    hub.repos[REPO].commit({"model-9.safetensors": b"mine", "eval.manifest.json": b"[]"})
    upload(REPO, [result(dtype="bfloat16")])
    assert hub.repos[REPO].commits[-1].deleted == ["model-1.safetensors", "model.safetensors.index.json"]
    assert "| bfloat16 |" in card_of(hub)[1]
    assert "| float16 |" not in card_of(hub)[1]


def test_a_file_removed_on_the_hub_is_restored(hub, result):
    upload(REPO, [result()])
    hub.repos[REPO].commit({}, delete=["model.safetensors"])
    upload(REPO, [result()])
    assert hub.repos[REPO].commits[-1].added == ["model.safetensors"]


@pytest.mark.parametrize(
    "edit", [lambda card: card + b"Thanks!\n", lambda card: card.replace(b"mit", b"gpl"), lambda card: b"Caf\xe9"]
)
def test_a_card_that_a_person_touched_is_kept(hub, result, edit):
    upload(REPO, [result()])
    repo = hub.repos[REPO]
    repo.commit({"README.md": (card := edit(repo.files["README.md"]))})
    assert upload(REPO, [result(SHARDED)]).card_kept
    assert repo.files["README.md"] == card
    assert "model-1.safetensors" in repo.files


def test_text_stays_text_and_local_paths_stay_home(hub, result, tmp_path):
    note = "# <b>x</b> | [a](b) *c* _d_ `e`\n---\nlicense: gpl"
    item = result(
        source=Origin("local", license="Mine: all rights\nreserved"),
        notes=[note],
        overrides=Overrides(pre_tokenizer="x\n```\n<b>"),
        record=replace(PASSED, notes=[f"torch cannot read {tmp_path}/my models/w.bin"]),
    )
    upload(REPO, [item])
    metadata, body = card_of(hub)
    assert metadata == {"library_name": "transformers", "license": "other", "tags": ["hf", "ckptflow"]}
    html = MarkdownIt().render(body)
    assert "<li># &lt;b&gt;x&lt;/b&gt; | [a](b) *c* _d_ `e` --- license: gpl</li>" in html
    assert "<b>" not in html
    assert "torch cannot read w.bin" in body
    assert "ckptflow convert SOURCE" in body


def test_the_card_says_what_tensors_verification_misses(hub, result):
    upload(REPO, [result(verification="tensors", record=Record(True, "tensors", "passed"))])
    assert "cannot show a wrong mapping" in card_of(hub)[1]


@pytest.mark.parametrize("together", [True, False])
def test_gguf_results_share_a_repo_and_a_card(hub, gguf, together):
    items = [gguf("q8_0"), gguf("q4_0", record=replace(PASSED, drift=replace(PASSED.drift, kl=0.25, top1=0.8)))]
    for batch in [items] if together else [items[:1], items[1:]]:
        upload(REPO, batch)
    upload(REPO, items[:1])
    repo = hub.repos[REPO]
    assert len(repo.commits) == (1 if together else 2)
    assert len(repo.files) == 5
    for label, figures in (("Q8_0", "0.00045 | 99.0%"), ("Q4_0", "0.25 | 80.0%")):
        file = f"tiny-{label}.gguf"
        assert repo.files[file] == gguf_file(label.lower())
        assert list(json.loads(repo.files[f"tiny-{label}.manifest.json"])["files"]) == [file]
        assert f"| [{file}]({file}) | {label} | 64 B | 0.43 | {figures} |" in card_of(hub)[1]
    assert "llama-cli -hf tester/tiny:Q8_0" in card_of(hub)[1]
    assert "ollama run hf.co/tester/tiny:Q8_0" in card_of(hub)[1]


def test_a_deleted_card_is_rebuilt_for_earlier_gguf_results_too(hub, gguf):
    upload(REPO, [gguf("q8_0")])
    hub.repos[REPO].commit({}, delete=["README.md"])
    upload(REPO, [gguf("q4_0")])
    assert "| Q8_0 | 64 B | – | – | – |" in card_of(hub)[1]


def test_drift_on_random_tokens_stays_off_the_card(hub, gguf):
    upload(REPO, [gguf("q8_0", record=replace(PASSED, drift=replace(PASSED.drift, sample="random")))])
    assert "0.00045" not in card_of(hub)[1]


def test_gguf_files_take_llama_cpps_labels(hub, gguf, result):
    parts = {f"model-0000{n}-of-00002.gguf": gguf_file("q4_k_m") for n in (1, 2)}
    modelfile = {"Modelfile": b'FROM ./model.gguf\nPARAMETER stop "./model.gguf"\n'}
    upload(REPO, [gguf("float16", modelfile), gguf("native"), gguf("bfloat16"), result(parts, "gguf", "q4_k_m")])
    files = hub.repos[REPO].files
    assert sorted(name for name in files if name.endswith(".gguf")) == [
        "tiny-BF16.gguf",
        "tiny-F16.gguf",
        "tiny-Q4_K_M-00001-of-00002.gguf",
        "tiny-Q4_K_M-00002-of-00002.gguf",
    ]
    assert files["tiny-F16.Modelfile"] == b'FROM ./tiny-F16.gguf\nPARAMETER stop "./model.gguf"\n'
    listed = json.loads(files["tiny-F16.manifest.json"])["files"]["tiny-F16.Modelfile"]
    assert listed["xxh3_128"] == xxhash.xxh3_128_hexdigest(files["tiny-F16.Modelfile"])
    assert "llama-cli -hf tester/tiny:Q4_K_M" in card_of(hub)[1]


def test_the_names_of_version_0_1_are_changed_in_the_same_commit(hub, gguf):
    hub.repos[REPO] = repo = Repo()
    for dtype in ("q8_0", "float16", "bfloat16", "native"):
        manifest = json.loads(Path(gguf(dtype).folder, "manifest.json").read_text())
        manifest["files"] = {f"tiny-{dtype}.gguf": manifest["files"]["model.gguf"]}
        repo.commit(
            {f"tiny-{dtype}.gguf": gguf_file(dtype), f"tiny-{dtype}.manifest.json": json.dumps(manifest).encode()}
        )
    upload(REPO, [gguf("q8_0"), gguf("native")])
    assert len(repo.commits) == 5
    stems = ("tiny-BF16", "tiny-F16", "tiny-Q8_0")
    assert set(repo.files) == {"README.md", *(stem + end for stem in stems for end in (".gguf", ".manifest.json"))}
    assert repo.files["tiny-F16.gguf"] == gguf_file("float16")
    assert list(json.loads(repo.files["tiny-F16.manifest.json"])["files"]) == ["tiny-F16.gguf"]


def test_a_licence_is_shared_but_never_replaces_another(hub, gguf):
    hub.repos[REPO] = repo = Repo()
    repo.commit({"NOTICE": b"a person's"})
    legal = {"LICENSE": b"terms", "NOTICE": b"the source's"}
    upload(REPO, [gguf("q8_0", legal), gguf("q4_0", legal)])
    upload(REPO, [gguf("q8_0", {"LICENSE": b"other terms"}, name="large")])
    assert {name: data for name, data in repo.files.items() if "." not in name} == {
        "LICENSE": b"terms",
        "NOTICE": b"a person's",
        "tiny-NOTICE": b"the source's",
        "large-LICENSE": b"other terms",
    }
    assert "llama-cli -hf tester/tiny --hf-file large-Q8_0.gguf" in card_of(hub)[1]


def test_subfolders_go_up_and_the_sources_card_gives_way(hub, result):
    modules = {"modules.json": b"[]", "1_Pooling/config.json": b"{}"}
    assert not upload(REPO, [result(SINGLE | modules | {"README.md": b"The source's"})]).card_kept
    files = hub.repos[REPO].files
    assert set(json.loads(files["manifest.json"])["files"]) == set(SINGLE | modules) < set(files)
    assert card_of(hub)[0]["library_name"] == "sentence-transformers"
    upload(REPO, [result()])
    assert hub.repos[REPO].commits[-1].deleted == sorted(modules)


OWN_LICENCE = {"license_name": "tiny-1.0", "license_link": "https://example.org/terms"}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"base_model": "org/base", "base_model_relation": "quantized", "license": "mit"}),
        (
            {"source": Origin("local", license="other", card=OWN_LICENCE | {"base_model": ["org/parent"]})},
            {"base_model": "org/parent", "base_model_relation": "finetune", "license": "other", **OWN_LICENCE},
        ),
        (
            {"source": Origin("local"), "base_source": SOURCE},
            {"base_model": "org/base", "base_model_relation": "finetune", "license": "mit"},
        ),
        (
            {
                "source": Origin("local", license="other", card=OWN_LICENCE),
                "card": {"license": "isc", "language": ["de"]},
            },
            {"license": "isc", "language": ["de"]},
        ),
    ],
    ids=["hub", "own card", "adapter", "stated"],
)
def test_where_the_metadata_comes_from(hub, gguf, fields, expected):
    upload(REPO, [gguf("q8_0", **fields)])
    usual = {"library_name": "gguf", "pipeline_tag": "text-generation", "tags": ["gguf", "ckptflow"]}
    assert card_of(hub)[0] == usual | expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", b'{"auto_map": {}, "codec": ["/home/ann/codec"]}', "a private path under codec"),
        ("generation_config.json", b'{"token": "abc"}', "a token"),
        ("modeling.py", b'load("/home/ann/codec")', "the private path /home/ann/codec"),
        ("notes.txt", b"hf_" + b"a" * 34, "an access token"),
    ],
)
def test_something_private_stops_the_upload_by_name(hub, result, name, content, cause):
    with pytest.raises(RefusalError, match=f"{name}: holds {cause}"):
        upload(REPO, [result(SINGLE | {name: content})])
    assert hub.requests == []


def test_results_that_would_collide_are_refused(hub, result, gguf):
    for items in ([result(), result(dtype="float32")], [gguf("q8_0"), gguf("q8_0")], [result(), gguf("q8_0")]):
        with pytest.raises(InputError, match="cannot share"):
            upload(REPO, items)
    assert hub.requests == []


def test_another_format_in_the_repo_is_not_overwritten(hub, result):
    upload(REPO, [result()])
    with pytest.raises(RefusalError, match="in the hf format"):
        upload(REPO, [result({"model.bin": b"flat"}, "llmc")])
    assert len(hub.repos[REPO].commits) == 1


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "chat_template.jinja", "manifest.json"])
def test_a_foreign_file_that_would_be_lost_or_loaded_is_refused(hub, result, name):
    hub.repos[REPO] = Repo()
    hub.repos[REPO].commit({name: b"older"})
    with pytest.raises(RefusalError, match=f"holds {name}, which ckptflow did not upload"):
        upload(REPO, [result(SHARDED)])
    assert hub.repos[REPO].files == {name: b"older"}


def test_weights_that_the_repo_ignores_are_not_called_uploaded(hub, result):
    hub.repos[REPO] = Repo()
    hub.repos[REPO].commit({".gitignore": b"model.safetensors\n"})
    with pytest.raises(ResourceError, match=r"left out model\.safetensors"):
        upload(REPO, [result()])


@pytest.mark.parametrize(
    "options",
    [{"record": replace(PASSED, passed=False)}, {"record": Record(True, "none", "")}, {"verification": "none"}],
)
def test_unverified_results_are_refused(hub, result, options):
    with pytest.raises(RefusalError, match="not uploaded"):
        upload(REPO, [result(**options)])
    assert hub.requests == []


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"WEIGHTS")])
def test_changed_results_are_refused(hub, result, damage):
    item = result()
    damage(Path(item.folder, "model.safetensors"))
    with pytest.raises(InputError, match=r"model\.safetensors no longer"):
        upload(REPO, [item])
    assert hub.requests == []


@pytest.mark.parametrize("status", [429, 503, DROP])
@pytest.mark.parametrize("route", ["create_repo", "info", "validate_yaml", "preupload", "lfs_put", "commit"])
def test_passing_failures_are_retried_with_back_off(hub, result, waits, route, status):
    hub.fail_next(route, status, times=2)
    assert upload(REPO, [result()]).commit == hub.repos[REPO].sha
    assert len(hub.repos[REPO].commits) == 1
    assert waits == [1, 2]


def test_a_commit_whose_answer_was_lost_is_not_repeated(hub, result):
    upload(REPO, [result(SHARDED)])
    hub.fail_next("commit", DROP, served=True)
    assert upload(REPO, [result()]).commit == hub.repos[REPO].sha
    assert len(hub.repos[REPO].commits) == 2


def test_a_card_edited_during_the_upload_is_kept(hub, result):
    hub.before["commit"] = lambda: hub.repos[REPO].commit({"README.md": b"Mine"})
    upload(REPO, [result()])
    assert hub.repos[REPO].files.items() >= (SINGLE | {"README.md": b"Mine"}).items()


@pytest.mark.parametrize("route", ["lfs_put", "commit"])
def test_a_failure_in_mid_upload_changes_nothing_and_a_rerun_completes(hub, result, route):
    upload(REPO, [result()])
    before = dict(hub.repos[REPO].files)
    hub.fail_next(route, 500, times=99)
    with pytest.raises(ResourceError, match="the Hub answered 500"):
        upload(REPO, [result(SHARDED)])
    assert hub.repos[REPO].files == before
    hub.fail_next(route, times=0)
    upload(REPO, [result(SHARDED)])
    assert hub.repos[REPO].files.items() >= SHARDED.items()
