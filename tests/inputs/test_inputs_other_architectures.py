"""hf -> hf with no declaration: the result must be the same model and tokenizer to transformers."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.models import folder_bytes
from support.tokenizers import write_byte_bpe, write_sentencepiece
from tokenizers import models

import ckptflow
from ckptflow.errors import InputError

TEXT = "Hello wor ld, 12 abc"
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "vocab_size": 430,
}
SETTINGS = {
    "t5": {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": 430},
    "gemma": SIZES | {"num_key_value_heads": 1, "head_dim": 8},
}


def word_list(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "wor", "ld", ",", "a", "##bc"]
    (folder / "vocab.txt").write_text("\n".join(words))


def spiece(folder):
    write_sentencepiece(folder, model_type="unigram", byte_fallback=False, vocab_size=120)
    (folder / "tokenizer.model").rename(folder / "spiece.model")


def pair(folder):
    """With no tokenizer_config.json, the architecture says what these two files mean."""
    write_byte_bpe(folder, 300)
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    for path in folder.glob("tokenizer*"):
        path.unlink()
    models.BPE(model["vocab"], list(map(tuple, model["merges"]))).save(str(folder))


def resaved(write):
    def both(folder):
        write(folder)
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)

    return both


CASES = {
    "BERT, vocab.txt": ("bert", "AutoModelForMaskedLM", word_list),
    "BERT, WordPiece": ("bert", "AutoModelForMaskedLM", resaved(word_list)),
    "RoBERTa, vocab.json": ("roberta", "AutoModelForMaskedLM", pair),
    "T5, spiece.model": ("t5", "AutoModelForSeq2SeqLM", spiece),
    "T5, Unigram": ("t5", "AutoModelForSeq2SeqLM", resaved(spiece)),
    "Gemma, tokenizer.model": ("gemma", "AutoModelForCausalLM", write_sentencepiece),
    "Phi, BPE": ("phi", "AutoModelForCausalLM", lambda folder: write_byte_bpe(folder, 300)),
}


def save(folder, case, rename=lambda name: name):
    """As a .bin, which holds tied weights twice."""
    model_type, loader, write_tokenizer = CASES[case]
    config = transformers.AutoConfig.for_model(model_type, **SETTINGS.get(model_type, SIZES))
    model = getattr(transformers, loader).from_config(config).eval()
    config.save_pretrained(folder)
    torch.save({rename(name): tensor for name, tensor in model.state_dict().items()}, folder / "pytorch_model.bin")
    write_tokenizer(folder)
    return model


@pytest.mark.parametrize("case", CASES)
def test_the_result_loads_with_its_tokenizer(tmp_path, case):
    model = save(source := tmp_path / "source", case)
    result = ckptflow.convert(source, "hf", tmp_path / "out", threads=1)
    loaded, info = getattr(transformers, CASES[case][1]).from_pretrained(result.folder, output_loading_info=True)
    assert not any(info.values()) and not result.manifest.notes
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.num_parameters() == model.num_parameters()  # still tied
    theirs, ours = (transformers.AutoTokenizer.from_pretrained(folder)(TEXT) for folder in (source, result.folder))
    assert ours == theirs
    rewritten = ("config.json", "pytorch_model.bin", "model.safetensors", "manifest.json")
    assert folder_bytes(result.folder, rewritten) == folder_bytes(source, rewritten)


@pytest.mark.parametrize(
    "rename",
    [lambda name: f"module._orig_mod.{name}", lambda name: name.replace("layer.0.", "layer.0._orig_mod.")],
    ids=["in front", "on a layer"],
)
def test_wrappers_marks_are_removed(tmp_path, rename):
    model = save(tmp_path / "source", "BERT, vocab.txt", rename)
    result = ckptflow.convert(tmp_path / "source", "hf", tmp_path / "out", threads=1)
    assert load_file(result.folder / "model.safetensors").keys() == model.state_dict().keys()


@pytest.mark.parametrize("dtype", ["native", "bfloat16"])
def test_tensors_of_any_type_and_shape(tmp_path, dtype):
    kernel = torch.arange(120.0).view(2, 3, 4, 5) / 7
    tensors = {
        "channels_last": kernel.contiguous(memory_format=torch.channels_last),
        "head.module.weight": kernel[1, :, ::2].half(),
        "scalar": torch.tensor(0.1),
        "steps": torch.tensor(2**40 + 1),
        "position_ids": torch.arange(9).expand(1, -1),
        "mask": torch.ones(3, 3).tril().bool(),
        "bytes": torch.arange(5, dtype=torch.uint8),
        "no_rows": torch.empty(0, 3),
        "no_columns": torch.empty(3, 0),
        "nothing": torch.empty(0, dtype=torch.int32),
    }
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text('{"model_type": "vit"}')
    torch.save(tensors, source / "pytorch_model.bin")
    result = ckptflow.convert(source, "hf", tmp_path / "out", dtype=dtype, threads=1)
    cast = {name: t.bfloat16() if dtype != "native" and t.is_floating_point() else t for name, t in tensors.items()}
    torch.testing.assert_close(load_file(result.folder / "model.safetensors"), cast, rtol=0, atol=0)


def test_a_damaged_tokenizer_is_refused(tmp_path):
    save(tmp_path, "Phi, BPE")
    (tmp_path / "tokenizer.json").write_text('{"model": {')
    with pytest.raises(InputError, match=r"tokenizer\.json: damaged"):
        ckptflow.inspect(tmp_path)


@pytest.mark.parametrize("family", [None, "gpt2"])
def test_a_word_list_travels_and_is_verified(copy_of, tmp_path, family):
    if family:
        copy_of(family).remove("tokenizer.json", "tokenizer_config.json")
        word_list(tmp_path / "source")
    else:
        save(tmp_path / "source", "BERT, vocab.txt")
    result = ckptflow.convert(tmp_path / "source", "hf", tmp_path / "out", threads=1).folder
    shutil.copy(result / "config.json", result / "vocab.txt")
    assert ckptflow.verify(tmp_path / "source", result).failures == [
        "the tokenizer's vocab.txt differs from the source's"
    ]
