"""Source tokenizers of every kind, and the steps that a conversion takes with them."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
from huggingface_hub import snapshot_download
from support.tokenizers import STYLES, write_byte_bpe, write_sentencepiece, write_tiktoken
from tokenizers import models

from ckptflow.records.checkpoint import Copy
from ckptflow.tokenizer import FILES, TokenIds, describe

REAL = {"real-gpt2": "openai-community/gpt2", "real-smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
GOLDEN = Path(__file__).parents[2] / "examples/golden/llama/hf"
NO_IDS = TokenIds()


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
        elif name == "metaspace":  # as transformers itself converts LLaMA's tokenizer.model
            from transformers import AutoTokenizer

            AutoTokenizer.from_pretrained(GOLDEN).save_pretrained(folder)
            (folder / "tokenizer.model").unlink(missing_ok=True)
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

    def edit(self, path, **changes):
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))

    def describe(self, folder, ids=NO_IDS, rows=None, **options):
        files = {name: str(folder / name) for name in FILES if (folder / name).exists()}
        model = folder / "model.gguf"
        return describe(files, ids, rows, str(model) if model.exists() else None, **options)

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
