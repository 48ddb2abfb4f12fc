"""Source tokenizers of every kind, and the steps that a conversion takes with them."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
from huggingface_hub import snapshot_download
from support.tokenizers import STYLES, write_byte_bpe, write_gemma, write_sentencepiece, write_tekken, write_tiktoken
from tokenizers import models

from ckptflow.formats import FORMATS
from ckptflow.records.checkpoint import Copy
from ckptflow.records.settings import Overrides
from ckptflow.tokenizer import FILES, TokenIds, describe
from ckptflow.verification.tokenizer import compare_tokenizers

REAL = {
    "real-gpt2": "openai-community/gpt2",
    "real-smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "real-granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "real-pythia": "EleutherAI/pythia-70m",
}
GOLDEN = Path(__file__).parents[2] / "examples/golden/llama/hf"
NO_IDS = TokenIds()
ROWS = 900


class Bench:
    def __init__(self, root):
        self.root = root

    def new_folder(self):
        folder = self.root / str(len(list(self.root.iterdir())))
        folder.mkdir()
        return folder

    def source(self, name):
        """A folder of tokenizer files that the test may change."""
        folder = self.new_folder()
        if name in STYLES:
            write_byte_bpe(folder, 600, name)
        elif name == "sentencepiece":
            write_sentencepiece(folder)
        elif name == "unigram":
            options = {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True}
            write_sentencepiece(folder, model_type="unigram", byte_fallback=False, vocab_size=120, **options)
        elif name == "tiktoken":
            write_tiktoken(folder, 600)
        elif name == "tekken.json":
            write_tekken(folder, 600)
        elif name in ("gemma", "gemma2"):
            write_gemma(folder, 600, tab_for_byte=name == "gemma2")
        elif name == "metaspace":
            return self.resaved(self.source("golden"), "llama")
        elif name == "mistral":
            write_sentencepiece(folder)
            self.edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)
            return self.resaved(folder, "mistral")
        elif name == "pair":
            write_byte_bpe(folder, 600)
            whole = json.loads((folder / "tokenizer.json").read_text())
            vocab = whole["model"]["vocab"] | {token["content"]: token["id"] for token in whole["added_tokens"]}
            models.BPE(vocab, list(map(tuple, whole["model"]["merges"]))).save(str(folder))
            (folder / "tokenizer.json").unlink()
            self.edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
        else:
            origin = GOLDEN if name == "golden" else Path(snapshot_download(REAL[name], allow_patterns=list(FILES)))
            for path in filter(Path.exists, map(origin.joinpath, FILES)):
                shutil.copyfile(path, folder / path.name)
        return folder

    def auto_tokenizer(self, folder, model_type="llama"):
        from transformers import AutoTokenizer

        self.edit(folder / "config.json", model_type=model_type)
        return AutoTokenizer.from_pretrained(folder)

    def resaved(self, source, model_type):
        """As a fine-tune leaves it: loaded and saved by transformers."""
        self.auto_tokenizer(source, model_type).save_pretrained(folder := self.new_folder())
        (folder / "tokenizer.model").unlink(missing_ok=True)
        return folder

    def edit(self, path, **changes):
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))

    def describe(self, folder, ids=NO_IDS, rows=None, **options):
        files = {name: str(folder / name) for name in FILES if (folder / name).exists()}
        model = folder / "model.gguf"
        return describe(files, ids, rows, str(model) if model.exists() else None, **options)

    def index(self, tokenizer, rows=None, pre_tokenizer=None, architecture="llama", format="hf", configs=()):
        """As much of an Index as the export of a tokenizer reads."""
        checkpoint = SimpleNamespace(format=format, configs=dict(configs))
        return SimpleNamespace(
            tokenizer=self.describe(tokenizer) if isinstance(tokenizer, Path) else tokenizer,
            overrides=Overrides(pre_tokenizer=pre_tokenizer),
            model=SimpleNamespace(vocab=rows or ROWS, architecture=architecture, hf_config="{}"),
            source=SimpleNamespace(checkpoint=checkpoint, tokenizer_origin=None),
        )

    def export(self, tokenizer, target, *arguments, **options):
        """`tokenizer` is a folder or its description."""
        return FORMATS[target].export(self.index(tokenizer, *arguments, **options))

    def convert(self, *arguments, **options):
        return self.write(self.export(*arguments, **options))

    def compare(self, source, converted, target="hf", rows=None):
        described = (self.describe(side) if isinstance(side, Path) else side for side in (source, converted))
        return compare_tokenizers(*described, rows or ROWS, target)

    def write(self, export):
        folder = self.new_folder()
        for name, content in export.files.items():
            (folder / name).write_bytes(Path(content.path).read_bytes() if isinstance(content, Copy) else content)
        if export.metadata:
            writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
            for key, value in export.metadata.items():
                kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
        return folder


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
