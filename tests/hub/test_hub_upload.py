import itertools
import json
from pathlib import Path

import pytest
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
    drift=Drift(4.5e-4, 0.99, 0.1, []),
)
SINGLE = {"config.json": b"{}", "model.safetensors": b"weights"}
SHARDED = {"config.json": b"{}", "model.safetensors.index.json": b"{}", "model-1.safetensors": b"one"}


@pytest.fixture
def result(tmp_path):
    numbers = itertools.count()

    def make(files=SINGLE, format="hf", dtype="float16", record=PASSED, **fields):
        folder = tmp_path / f"result {next(numbers)}"
        folder.mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        identities = {name: identify(folder / name) for name in files}
        model, tools = {"family": "llama"}, {"ckptflow": "1.0"}
        manifest = Manifest(1, SOURCE, None, Target(format, dtype), Overrides(), model, tools, identities, [], "full")
        write_record(folder / "manifest.json", replace(manifest, **fields))
        write_record(folder.with_suffix(".json"), record)
        return Item(str(folder), str(folder.with_suffix(".json")), "tiny")

    return make


@pytest.fixture
def gguf(result):
    return lambda dtype, **options: result({"model.gguf": dtype.encode()}, "gguf", dtype, **options)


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
    for fact in (command, PASSED.verdict, "1.25e-05", "0.00045", "99.0%", "no chat template", "from_pretrained", REPO):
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
    assert metadata == {"library_name": "transformers", "license": "other", "tags": ["ckptflow", "hf"]}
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
    items = [gguf("q8_0"), gguf("q4_0", record=replace(PASSED, drift=Drift(0.25, 0.8, 1.0, [])))]
    for batch in [items] if together else [items[:1], items[1:]]:
        upload(REPO, batch)
    upload(REPO, items[:1])
    repo = hub.repos[REPO]
    assert len(repo.commits) == (1 if together else 2)
    assert len(repo.files) == 5
    for dtype, drift in (("q8_0", "KL 0.00045"), ("q4_0", "KL 0.25")):
        assert repo.files[f"tiny-{dtype}.gguf"] == dtype.encode()
        assert list(json.loads(repo.files[f"tiny-{dtype}.manifest.json"])["files"]) == [f"tiny-{dtype}.gguf"]
        assert f"tiny/tiny-{dtype}.gguf" in card_of(hub)[1]
        assert drift in card_of(hub)[1]


def test_a_deleted_card_is_rebuilt_for_earlier_gguf_results_too(hub, gguf):
    upload(REPO, [gguf("q8_0")])
    hub.repos[REPO].commit({}, delete=["README.md"])
    upload(REPO, [gguf("q4_0")])
    assert "## tiny-q8_0.gguf" in card_of(hub)[1]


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
