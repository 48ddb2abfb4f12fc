"""Every file of a source travels, is needless, or is named as left; and a GGUF says what its model is."""

import json
import shlex
import subprocess

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from support.fake_hub import Repo, hub, waits  # noqa: F401
from support.models import edit_json, folder_bytes, load_hf, save_tiny
from support.programs import require
from support.tokenizers import write_tiktoken

import ckptflow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CARD = b"""---
license: other
license_name: tiny-1.0
license_link: LICENSE
base_model: org/base
tags: [pirate, safetensors]
language: en
---
"""
LEGAL = {"LICENSE": b"Terms \xa9\r\n", "NOTICE.txt": b"By us"}
BELONGING = {
    "README.md": CARD,
    "voices.pt": b"\x80small",
    "model-mtp.safetensors": b"\x80",
    "sampler.py": b"x = 1\n",
    "scaler.pkl": b"\x80",
    "model_args.json": b"{}",
    "web/manifest.json": b"{}",
    "assets/deep/logo.png": b"\x89PNG",
}
NEEDLESS = [
    *("optimizer.pt", "rng_state_0.pth", "training_args.bin", "trainer_state.json", "runs/a/events.out.tfevents.1"),
    *("checkpoint-5/config.json", "checkpoint-5/model.safetensors", "global_step5/mp_rank_00_model_states.pt"),
    *("onnx/config.json", "model.onnx", "tf_model.h5", "flax_model.msgpack", "rust_model.ot", "pytorch_model.bin"),
    *(
        "original/consolidated.00.pth",
        "original/params.json",
        "64.tflite",
        "model.fp16.safetensors",
        "pytorch_model.bin.index.json",
        "pytorch_model-00001-of-00002.bin",
        ".gitattributes",
        "__pycache__/a.pyc",
    ),
]
LEFT = {
    ".env": b"KEY=1",
    "secrets.yaml": b"",
    "manifest.json": b"{}",
    "train.jsonl": b"{}",
    "data/chats.txt": b"",
    "adapter_config.json": b"{}",
    "adapter_model.safetensors": b"",
    "ema.pt": bytes(500_000),
    "draft/config.json": b"{}",
    "draft/model.safetensors": b"x",
}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def convert(source, to, output, **options):
    return ckptflow.convert(source, to, output, **{"verify": "none"} | options)


def keys_of(result):
    return {name: field.contents() for name, field in gguf.GGUFReader(result.folder / "model.gguf").fields.items()}


@pytest.fixture
def source(copy_of):
    return copy_of("llama").path


@pytest.mark.parametrize("place", ["local", "hub", "hub subfolder"])
def test_each_file_travels_or_is_needless_or_is_named(source, tmp_path, hub, place):  # noqa: F811
    plain = set(folder_bytes(source))
    put(source, LEGAL | BELONGING | LEFT | dict.fromkeys(NEEDLESS, b"needless"))
    if place != "local":
        inside = "sub/" * (place != "hub")
        hub.repos["org/model"] = Repo()
        files = {name if name in LEGAL else inside + name: data for name, data in folder_bytes(source).items()}
        hub.repos["org/model"].commit(files)
        source = f"hf://org/model/{inside}"
    result = convert(source, "hf", tmp_path / "out")
    written = folder_bytes(result.folder)
    del written["manifest.json"]
    assert {name: data for name, data in written.items() if name not in plain} == LEGAL | BELONGING
    notes = " ".join(result.manifest.notes)
    assert [name for name in LEFT if name.partition("/")[0] not in notes] == []
    assert [name for name in NEEDLESS if name in notes] == []
    assert b"needless" not in folder_bytes(tmp_path / "hf-home").values()


@pytest.mark.parametrize("format", ["gguf", "litgpt", "meta"])
def test_other_formats_take_the_licence_and_name_the_rest(source, tmp_path, format):
    result = convert(put(source, LEGAL | BELONGING), format, tmp_path / "out")
    assert {name: data for name, data in folder_bytes(result.folder).items() if name in LEGAL | BELONGING} == LEGAL
    assert any(", ".join(sorted(BELONGING.keys() - {"README.md"})) in note for note in result.manifest.notes)
    assert (
        folder_bytes(convert(result.folder, "hf", tmp_path / "back", overrides={"context": 200}).folder).items()
        >= LEGAL.items()
    )


@pytest.mark.parametrize("address", ["{}", "hf://org/split", "hf://org/split/{1}"])
def test_a_split_gguf_is_one_source(source, tmp_path, hub, address):  # noqa: F811
    split = convert(put(source, LEGAL), "gguf", tmp_path / "split", max_shard_size="300kB")
    parts = sorted(name for name in split.manifest.files if name.endswith(".gguf"))
    hub.repos["org/split"] = Repo()
    hub.repos["org/split"].commit(folder_bytes(split.folder))
    stated = {"name": "tiny", "card": {"base_model": "org/base"}}
    joined = convert(address.format(split.folder, parts[1]), "gguf", tmp_path / "joined", **stated)
    whole = convert(source, "gguf", tmp_path / "whole", **stated)
    assert joined.manifest.files == whole.manifest.files


def test_a_lone_file_among_downloads_takes_the_licence_and_no_private_paper(source, tmp_path):
    downloads = put(tmp_path / "Downloads", LEGAL | dict.fromkeys(["drivers_license.jpg", "notice_of_tax.txt"], b""))
    file = (convert(source, "gguf", tmp_path / "first").folder / "model.gguf").rename(downloads / "tiny.gguf")
    assert convert(file, "gguf", tmp_path / "out").manifest.files.keys() == {"model.gguf", "Modelfile", *LEGAL}


def test_a_tiktoken_file_stays_for_the_class_that_reads_it(source, tmp_path):
    write_tiktoken(source, 290)
    result = convert(source, "hf", tmp_path / "out", verify="tensors")
    assert (result.folder / "tokenizer.model").read_bytes() == (source / "tokenizer.model").read_bytes()


@pytest.mark.parametrize("vocabulary", ["tokenizer.model", "vocab.json"])
def test_a_tokenizer_with_code_of_its_own_is_copied_and_not_taken_for_another(source, tmp_path, vocabulary):
    (source / "tokenizer.json").unlink()
    write_tiktoken(source, 290) if vocabulary == "tokenizer.model" else put(source, {vocabulary: {"a": 0}})
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}}
    put(source, {"tokenizer_config.json": config, "tokenization_own.py": b"class Own: ..."})
    result, changed = convert(source, "hf", tmp_path / "out", verify="full"), ["config.json", "manifest.json"]
    assert folder_bytes(result.folder, changed).keys() == folder_bytes(source, changed).keys()
    (result.folder / vocabulary).write_bytes((source / vocabulary).read_bytes().replace(b"0", b"1"))
    assert ckptflow.verify(source, result.folder).failures == [
        f"the tokenizer's {vocabulary} differs from the source's"
    ]
    with pytest.raises(ckptflow.RefusalError, match=f"only .*{vocabulary}.* of a kind"):
        convert(source, "gguf", tmp_path / "gguf")


def test_metas_tokenizer_file_leaves_the_models_stops_as_they_are(tmp_path):
    source = save_tiny(tmp_path / "source", tokenizer=False, vocab_size=556, bos_token_id=300, eos_token_id=301)
    write_tiktoken(tmp_path / "original", 300)
    result = convert(source, "hf", tmp_path / "out", tokenizer=tmp_path / "original/tokenizer.model", verify="tensors")
    assert transformers.GenerationConfig.from_pretrained(result.folder).eos_token_id == 301


def test_a_result_inside_its_source_is_not_part_of_it(source):
    first = folder_bytes(convert(source, "hf", source / "out").folder)
    assert folder_bytes(convert(source, "hf", source / "out").folder) == first


def test_a_link_that_leads_out_of_the_folder_is_not_followed(source, tmp_path):
    for name in ("notes.txt", "LICENSE"):
        (source / name).symlink_to(put(tmp_path, {"elsewhere/diary": b"private"}) / "elsewhere/diary")
    (source / "gone.txt").symlink_to("nowhere")
    result = convert(source, "hf", tmp_path / "out")
    assert b"private" not in folder_bytes(result.folder).values()
    assert all(name in " ".join(result.manifest.notes) for name in ("notes.txt", "LICENSE", "gone.txt"))


def test_a_sentence_transformer_keeps_every_file(tmp_path):
    from huggingface_hub import hf_hub_download

    folder = convert(f"hf://{MINILM}", "hf", tmp_path / "out", dtype="float16").folder
    for name in (
        "modules.json",
        "1_Pooling/config.json",
        "sentence_bert_config.json",
        "config_sentence_transformers.json",
    ):
        with open(hf_hub_download(MINILM, name), "rb") as original:  # noqa: PTH123
            assert (folder / name).read_bytes() == original.read()


def embedder(folder, pooling, *more):
    steps = enumerate(["Transformer", "Pooling", *more, "Normalize"])
    modules = [
        {"path": f"{n}_{step}" if n else "", "type": f"sentence_transformers.models.{step}"} for n, step in steps
    ]
    return put(folder, {"modules.json": modules, "1_Pooling/config.json": pooling})


def test_a_module_keeps_one_copy_of_its_weights(source, tmp_path):
    dense = {"2_Dense/config.json": b"{}", "2_Dense/model.safetensors": bytes(900_000)}
    put(embedder(source, {}, "Dense"), dense | {"2_Dense/pytorch_model.bin": b"again"})
    written = folder_bytes(convert(source, "hf", tmp_path / "out").folder)
    assert {name: data for name, data in written.items() if name.startswith("2_")} == dense


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [({"pooling_mode_lasttoken": True}, lambda states: states[-1]), ({"pooling_mode": "mean"}, lambda s: s.mean(0))],
    ids=["last", "mean"],
)
def test_llama_cpp_pools_as_the_embedder_does(tmp_path, pooling, pool):
    source, text = embedder(save_tiny(tmp_path / "source", "qwen3"), pooling), "Hello"
    result = convert(source, "gguf", tmp_path / "out")
    program, *arguments = shlex.split(result.usage)
    command = [require(program), *arguments, "-t", "1"]
    runs = (
        subprocess.run([*command, "--embd-output-format", "array"], check=True, capture_output=True) for _ in range(50)
    )
    answer = next(run.stdout for run in runs if b"]]" in run.stdout)  # it often exits before it has printed all
    ids = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids
    with torch.no_grad():
        expected = pool(transformers.AutoModel.from_pretrained(source)(torch.tensor([ids])).last_hidden_state[0])
    np.testing.assert_allclose(json.loads(answer), [expected / expected.norm()], atol=2e-3)  # its cache is float16
    assert not any("left behind" in note for note in result.manifest.notes)

    back = convert(result.folder, "hf", tmp_path / "back").folder
    again = convert(back, "gguf", tmp_path / "again")
    assert keys_of(again)["qwen3.pooling_type"] == keys_of(result)["qwen3.pooling_type"]


@pytest.mark.parametrize(
    ("pooling", "more", "cause"),
    [
        ({"pooling_mode_mean_tokens": True}, ["Dense"], "Dense module"),
        ({"pooling_mode_max_tokens": True}, [], "pools by .*max"),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}, [], "pools by"),
        ({"pooling_mode_mean_tokens": True, "include_prompt": False}, [], "include_prompt"),
    ],
)
def test_embeddings_that_llama_cpp_cannot_compute_are_refused(source, tmp_path, pooling, more, cause):
    with pytest.raises(ckptflow.RefusalError, match=cause):
        convert(embedder(source, pooling, *more), "gguf", tmp_path / "out")


def test_a_gguf_says_what_its_card_does(source, tmp_path):
    result = convert(put(source, {"README.md": CARD}), "gguf", tmp_path / "out", name="Tiny", card={"language": "de"})
    stated = {
        "general.name": "Tiny",
        "general.size_label": "200K",
        "general.license": "other",
        "general.license.name": "tiny-1.0",
        "general.license.link": "LICENSE",
        "general.base_model.count": 1,
        "general.base_model.0.repo_url": "https://huggingface.co/org/base",
        "general.tags": ["pirate"],
        "general.languages": ["de"],
    }
    assert {key: keys_of(result).get(key) for key in stated} == stated
    assert convert(result.folder, "hf", tmp_path / "back").manifest.source.card["license_name"] == "tiny-1.0"
    relicensed = keys_of(convert(result.folder, "gguf", tmp_path / "again", card={"license": "mit"}))
    changed = {"general.license": "mit", "general.license.name": None, "general.license.link": None}
    assert {key: relicensed.get(key) for key in stated} == stated | changed


def test_an_old_models_sampling_defaults_come_from_its_config(source, tmp_path):
    (source / "generation_config.json").unlink()
    edit_json(source / "config.json", do_sample=True, temperature=0.25)
    result = convert(source, "gguf", tmp_path / "out", verify="tensors")
    assert keys_of(result)["general.sampling.temp"] == load_hf(source).generation_config.temperature == 0.25


def test_a_licence_may_have_spaces_in_its_name(source, tmp_path):
    result = convert(put(source, {"Qwen LICENSE AGREEMENT": b"Terms"}), "gguf", tmp_path / "out")
    assert (result.folder / "Qwen LICENSE AGREEMENT").read_bytes() == b"Terms"


def test_another_tools_general_keys_stay_or_are_named(source, tmp_path):
    from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

    reader = gguf.GGUFReader(convert(source, "gguf", tmp_path / "first").folder / "model.gguf")
    added = {
        "general.author": "Ann",
        "general.size_label": "0.2M",
        "general.name": "Hers",
        "general.url": "/home/ann/m",
    }
    details = {key: MetadataDetails(gguf.GGUFValueType.STRING, value) for key, value in added.items()}
    copy_with_new_metadata(reader, gguf.GGUFWriter(tmp_path / "hers.gguf", "llama"), details, [])
    keys = keys_of(convert(tmp_path / "hers.gguf", "gguf", tmp_path / "out", dtype="q8_0"))
    assert {key: keys.get(key) for key in added} == added | {"general.url": None}
    assert "general.author" in " ".join(convert(tmp_path / "hers.gguf", "hf", tmp_path / "hf").manifest.notes)
