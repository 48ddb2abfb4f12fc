"""Small generated tokenizers, made by the real libraries and by none of ckptflow's code."""

import io
import json
import random
import string
from base64 import b64encode
from functools import cache
from pathlib import Path

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

STYLES = ("gpt-2", "smollm", "llama-bpe", "qwen2")
BOS, EOS = "<|begin|>", "<|endoftext|>"
CHAT_TEMPLATE = "{% for message in messages %}{{ message['role'] }}: {{ message['content'] + eos_token }}\n{% endfor %}"
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def write_byte_bpe(folder: Path, size: int, style: str = "gpt-2", seed: int = 0) -> None:
    """tokenizer.json and tokenizer_config.json with exactly `size` ids; the last two are BOS and EOS."""
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": BOS, "eos_token": EOS}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(_byte_bpe(size, style, seed), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": CHAT_TEMPLATE}))


def write_sentencepiece(folder: Path, **options: object) -> None:
    """tokenizer.model of 320 pieces (unk 0, bos 1, eos 2), trained as LLaMA's unless `options` say otherwise."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(_sentencepiece(**options))


def write_tiktoken(folder: Path, ranks: int) -> None:
    """tokenizer.model of `ranks` (at least 268) lines. With LLaMA 3's special tokens that makes `ranks + 256` ids."""
    visible = [byte for byte in range(256) if chr(byte) in pre_tokenizers.ByteLevel.alphabet()]
    hidden = [byte for byte in range(256) if byte not in visible]
    byte_of = {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}
    vocab = json.loads(_byte_bpe(ranks + 2, "llama-bpe", 0))["model"]["vocab"]
    lines = [b"%s %d\n" % (b64encode(bytes(map(byte_of.get, token))), rank) for token, rank in vocab.items()]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(b"".join(lines))


def _corpus(words: int, seed: int) -> list[str]:
    """Lines of made-up words, with the digits, spaces and apostrophes that tell splitting rules apart."""
    rng = random.Random(seed)
    weights = [rng.random() ** 2 + 0.05 for _ in string.ascii_lowercase]
    extras = ["1234567", "  12", "I'LL", "    x", "é", "日本", "();\r\n"]

    def word() -> str:
        return "".join(rng.choices(string.ascii_lowercase, weights, k=rng.randint(2, 9)))

    return [" ".join([*(word() for _ in range(10)), rng.choice(extras)]) for _ in range(words // 10)]


@cache
def _byte_bpe(size: int, style: str, seed: int) -> str:
    def by_pattern(pattern: str) -> list[pre_tokenizers.PreTokenizer]:
        return [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]

    steps = {
        "gpt-2": [pre_tokenizers.ByteLevel(False)],
        "smollm": [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)],
        "llama-bpe": by_pattern(LLAMA3_PATTERN),
        "qwen2": by_pattern(LLAMA3_PATTERN.replace("{1,3}", "")),
    }
    tokenizer = Tokenizer(models.BPE(ignore_merges=style == "llama-bpe"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps[style])
    tokenizer.decoder = decoders.ByteLevel()
    if style == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size - 2, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_corpus(size + 500, seed), trainer)
    tokenizer.add_special_tokens([BOS, EOS])
    if style == "llama-bpe":
        tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, size - 2)])
    assert tokenizer.get_vocab_size() == size
    return tokenizer.to_str()


@cache
def _sentencepiece(**options: object) -> bytes:
    llama = {
        "model_type": "bpe",
        "vocab_size": 320,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_corpus(1000, 0)), model_writer=model, num_threads=1, minloglevel=2, **llama | options
    )
    return model.getvalue()
