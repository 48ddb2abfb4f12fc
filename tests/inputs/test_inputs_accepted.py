"""Each untidy source gives the weights that the clean one gives, and passes full verification."""

import argparse
import json
from codecs import BOM_UTF8
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import GOLDEN, edit_json, folder_bytes, hf_logits
from support.tokenizers import write_byte_bpe

import ckptflow

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
BIN_INDEX = "pytorch_model.bin.index.json"


def weights(source, to, output, **options):
    result = ckptflow.convert(source, to, output, threads=1, **options)
    assert result.verification.passed
    (path,) = (path for path in output.iterdir() if path.suffix in (".safetensors", ".pth", ".bin", ".gguf"))
    return path.read_bytes()


@pytest.fixture(scope="module")
def expected(clean, tmp_path_factory):
    @cache
    def of(model, to):
        return weights(clean(model), to, tmp_path_factory.mktemp("expected"), dtype="float32", verify="none")

    return of


def as_hub_snapshot(folder):
    (blobs := folder.path.with_name("blobs")).mkdir()
    for n, path in enumerate(sorted(folder.path.iterdir())):
        path.rename(blobs / str(n))
        path.symlink_to(f"../blobs/{n}")


def read_only(folder):
    for path in (*folder.path.iterdir(), folder.path):
        path.chmod(0o555)


def with_stale_bin(folder):
    torch.save({name: tensor + 1 for name, tensor in folder.tensors.items()}, folder / "pytorch_model.bin")


def with_training_files(folder):
    for name in ("optimizer.pt", "scheduler.pt", "training_args.bin", "rng_state_0.pth", "._model.safetensors"):
        folder.write(name, "never opened")
    for name in ("original/consolidated.00.pth", "original/params.json", "checkpoint-5/model.safetensors"):
        folder.write(name, "never opened")


def training_checkpoint(folder, key, **options):
    optimizer = torch.optim.AdamW(parameters := [torch.nn.Parameter(t.clone()) for t in folder.tensors.values()])
    sum(parameter.sum() for parameter in parameters).backward()
    optimizer.step()
    rest = {"optimizer": optimizer.state_dict(), "args": argparse.Namespace(lr=1), "rng": torch.get_rng_state()}
    folder.save({key: folder.tensors, **rest}, "ckpt.pt", **options)


def on_one_storage(folder):
    flat = torch.cat([torch.ones(3), *(tensor.flatten() for tensor in folder.tensors.values())])
    parts = flat[3:].split([tensor.numel() for tensor in folder.tensors.values()])
    folder.save({name: part.view_as(t) for (name, t), part in zip(folder.tensors.items(), parts, strict=True)})


def mixed(folder):
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    folder.save({name: tensor.to(dtypes[n % 4]) for n, (name, tensor) in enumerate(folder.tensors.items())})


def from_windows(folder):
    for path in folder.path.glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent=2)
        path.write_bytes(BOM_UTF8 + text.replace("\n", "\r\n").encode())


def named(name):
    return lambda folder: folder / name


def sharded(whole="model.safetensors"):
    return lambda folder: folder.shard(whole)


def transposed(folder):
    folder.map(tensor=lambda tensor: tensor.t().contiguous().t())


def renamed(old, new):
    return lambda folder: folder.map(name=lambda name: name.replace(old, new, 1))


MASKS = {
    "transformer.h.0.attn.bias": torch.ones(1, 1, 9, 9).bool(),
    "transformer.h.1.attn.masked_bias": torch.tensor(-torch.inf),
}
LATER_KEYS = ("rope_parameters", "head_dim", "attention_bias", "mlp_bias", "dtype", "hidden_act", "tie_word_embeddings")
# Each is a model and the steps that disturb it. The last step may return the path to name.
KINDS = {
    "odd folder name": ("llama", lambda f: f.path.rename(f.path.with_name("""my "model's" $HOME {size} [ü]* 模型"""))),
    "home folder": ("llama", lambda f: "~/source"),
    "weight file named": ("llama", named("model.safetensors")),
    "config named": ("llama", named("config.json")),
    "index named": ("llama", sharded("pytorch_model.bin"), named(BIN_INDEX)),
    "one shard named": ("gpt2", sharded(), named("model-00002-of-00002.safetensors")),
    "Hub cache snapshot": ("llama", sharded(), as_hub_snapshot),
    "link named": ("gpt2", as_hub_snapshot, named("model.safetensors")),
    "read-only": ("llama", read_only),
    "safetensors before .bin": ("llama", with_stale_bin),
    "shards before .bin": ("gpt2", sharded(), with_stale_bin),
    "training files beside": ("llama", with_training_files),
    "any file name": ("llama", lambda f: f.save(f.tensors, "state_dict.pt"), with_training_files),
    "safetensors called .bin": ("gpt2", lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin").parent),
    "under model": ("llama", lambda f: training_checkpoint(f, "model")),
    "under state_dict, legacy": (
        "gpt2",
        lambda f: training_checkpoint(f, "state_dict", _use_new_zipfile_serialization=False),
    ),
    "legacy": ("llama", lambda f: f.save(f.tensors, _use_new_zipfile_serialization=False)),
    "protocol 5": ("llama", lambda f: f.save(f.tensors, pickle_protocol=5)),
    "compiled and DDP": ("gpt2", renamed("", "module._orig_mod.")),
    "wrapped layers": ("llama", renamed(".mlp.", "._checkpoint_wrapped_module._orig_mod.mlp.module.")),
    "Lightning's model.": ("llama", renamed("", "model.")),
    "without transformer.": ("gpt2", renamed("transformer.", "")),
    "stale masks": ("gpt2", lambda f: f.update(MASKS)),
    "stale inv_freq": ("llama", lambda f: f.update({"model.layers.1.self_attn.rotary_emb.inv_freq": torch.ones(8)})),
    "transposed views": ("llama", transposed),
    "transposed Conv1D": ("gpt2", transposed),
    "every other value": ("llama", lambda f: f.map(tensor=lambda t: torch.stack([-t, t, -t], -1)[..., 1])),
    "one storage": ("llama", on_one_storage),
    "mixed dtypes": ("llama", mixed),
    "tied, head only": ("tied", lambda f: f.update({HEAD: f.tensors[EMBEDDING]}, without=EMBEDDING)),
    "tied, shared": ("tied", lambda f: f.update({HEAD: f.tensors[EMBEDDING]})),
    "tied, copied": ("tied", lambda f: f.update({HEAD: f.tensors[EMBEDDING].half()})),
    "tied, GPT-2": ("gpt2", lambda f: f.update({HEAD: f.tensors["transformer.wte.weight"].clone()})),
    "said to be tied": ("llama", lambda f: f.config(tie_word_embeddings=True)),
    "config of 2023": (
        "llama",
        lambda f: f.config(
            *LATER_KEYS,
            torch_dtype="float16",
            architectures=["LLaMAForCausalLM"],
            pad_token_id=-1,
            max_sequence_length=200,
        ),
    ),
    "config of 2024": (
        "llama",
        lambda f: f.config("rope_parameters", rope_theta=10000, rope_scaling=None, pretraining_tp=1),
    ),
    "config of 2019": (
        "gpt2",
        lambda f: f.write(
            "config.json",
            '{"n_ctx": 200, "n_positions": 200, "n_embd": 96, "n_head": 8, "n_layer": 2, "vocab_size": 301}',
        ),
    ),
    "byte-order marks and CRLF": ("llama", sharded(), from_windows),
}
TARGETS = {
    "llama": ["hf", "gguf", "lit-llama", "litgpt", "meta"],
    "gpt2": ["hf", "gguf", "llmc"],
    "tied": ["hf", "gguf"],
}


@pytest.mark.parametrize("kind", KINDS)
def test_same_weights_as_from_the_clean_source(copy_of, expected, tmp_path, monkeypatch, kind):
    model, *steps = KINDS[kind]
    folder = copy_of(model)
    monkeypatch.setenv("HOME", str(tmp_path))
    source = [step(folder) for step in steps][-1] or folder.path
    before = folder_bytes(tmp_path)
    to = TARGETS[model][list(KINDS).index(kind) % len(TARGETS[model])]  # each kind is handled once for all formats
    assert weights(source, to, tmp_path / "out", dtype="float32") == expected(model, to)
    assert folder_bytes(tmp_path).items() >= before.items()


@pytest.mark.parametrize("to", ["hf", "lit-llama"])
@pytest.mark.parametrize(
    "change",
    [lambda f: write_byte_bpe(f.path, 280), lambda f: f.remove(TOKENIZER[1]), lambda f: f.remove(*TOKENIZER)],
    ids=["shorter than the embedding", "only tokenizer.json", "none"],
)
def test_any_tokenizer(copy_of, expected, tmp_path, change, to):
    change(folder := copy_of("llama"))
    assert weights(folder.path, to, tmp_path / "out") == expected("llama", to)


def test_only_tokenizer_model(tmp_path):
    (source := tmp_path / "source").mkdir()
    for path in (GOLDEN / "llama/hf").iterdir():
        if path.name != "tokenizer_config.json":
            (source / path.name).symlink_to(path)
    assert weights(source, "gguf", tmp_path / "a") == weights(GOLDEN / "llama/hf", "gguf", tmp_path / "b")


def test_a_head_that_differs_is_kept_and_untied(clean, copy_of, tmp_path):
    (folder := copy_of("llama")).config(tie_word_embeddings=True)
    result = ckptflow.convert(folder.path, "hf", tmp_path / "out", verify="none").folder
    assert json.loads((result / "config.json").read_text())["tie_word_embeddings"] is False
    assert torch.equal(hf_logits(result), hf_logits(clean("llama")))


def test_native_keeps_each_tensors_dtype(copy_of, tmp_path):
    mixed(folder := copy_of("llama"))
    weights(folder.path, "hf", tmp_path / "out")
    found, stored = load_file(tmp_path / "out/model.safetensors"), torch.load(folder / "pytorch_model.bin")
    torch.testing.assert_close(found, stored, rtol=0, atol=0)


def test_the_config_may_name_the_weights(copy_of, expected, tmp_path):
    save_file((folder := copy_of("llama")).tensors, folder / "chosen.safetensors")
    folder.write("model.safetensors", "never opened")
    edit_json(folder / "config.json", transformers_weights="chosen.safetensors")
    assert weights(folder.path, "hf", tmp_path / "out") == expected("llama", "hf")


@pytest.mark.parametrize(
    ("format", "file"), [("litgpt", "lit_model.pth"), ("meta", "consolidated.00.pth"), ("lit-llama", "lit-llama.pth")]
)
def test_training_checkpoints_of_other_formats(clean, tmp_path, format, file):
    source = ckptflow.convert(clean("llama"), format, tmp_path / "source", verify="none").folder
    options = {"overrides": {"heads": 6, "context": 200}}
    wanted = weights(source, "hf", tmp_path / "clean", verify="none", **options)
    tensors = {
        f"_forward_module._orig_mod.{name}": t.t().contiguous().t() for name, t in torch.load(source / file).items()
    }
    torch.save({"model": tensors, "hparams": argparse.Namespace()}, source / file)
    (source / "config.json").write_bytes((clean("llama") / "config.json").read_bytes())
    for path in source.glob("*.yaml"):
        path.write_bytes(BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert weights(source / file, "hf", tmp_path / "out", **options) == wanted


@pytest.mark.parametrize(
    ("to", "dtype"), [("Lit-LLaMA", "fp16"), ("lit_llama", "half"), ("LIT-LLAMA", "torch.float16")]
)
def test_spellings(clean, tmp_path, to, dtype):
    target = ckptflow.convert(clean("llama"), to, tmp_path / "out", dtype=dtype, verify="none").manifest.target
    assert (target.format, target.dtype) == ("lit-llama", "float16")
