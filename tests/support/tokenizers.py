"""Small generated tokenizers, made by the real libraries and by none of ckptflow's code."""

import io
import json
import random
import string
from base64 import b64encode
from functools import cache
from pathlib import Path
from typing import NamedTuple

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

BOS, EOS = "<|begin|>", "<|endoftext|>"
CHAT_TEMPLATE = "{% for message in messages %}{{ message['role'] }}: {{ message['content'] + eos_token }}\n{% endfor %}"
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
# As in Mistral's templates, the system prompt goes before the last question.
SYSTEM_LAST_TEMPLATE = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\\n\\n' }}{% endif %}"
    "{{ m.content }}[/INST]{% else %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
)
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN35_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_O200K_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_PATTERN = _O200K_PATTERN.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
_DEEPSEEK_PATTERNS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
_CODER_PATTERNS = ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+")
_CL100K_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)


class Style(NamedTuple):
    """A byte-level tokenizer as a family of models defines it."""

    rule: str  # llama.cpp's name for it
    patterns: tuple[str, ...] = ()  # with none, ByteLevel splits by its own
    digits: bool = False
    inverted: bool = False  # the patterns remove what they do not match
    ignore_merges: bool = False
    nfc: bool = False
    bos: bool = False


STYLES = {
    "gpt-2": Style("gpt-2"),
    "smollm": Style("smollm", digits=True),
    "llama-bpe": Style("llama-bpe", (LLAMA3_PATTERN,), ignore_merges=True, bos=True),
    "qwen2": Style("qwen2", (LLAMA3_PATTERN.replace("{1,3}", ""),), nfc=True),
    "qwen3.5": Style("qwen35", (_QWEN35_PATTERN,), nfc=True),
    "neox": Style("olmo", nfc=True),
    "cohere": Style("command-r", digits=True, nfc=True, bos=True),
    "aya": Style("tiny_aya", (r"\d{1,3}(?=(?:\d{3})*\b)", _O200K_PATTERN), bos=True),
    "olmo2": Style("dbrx", (LLAMA3_PATTERN,), inverted=True),  # Phi-4's too
    "lfm2": Style("dbrx", (LLAMA3_PATTERN,), bos=True),
    "glm": Style("llama-bpe", (LLAMA3_PATTERN,), ignore_merges=True),  # SmolLM3's too
    "cl100k": Style("dbrx", (_CL100K_PATTERN,)),
    "tekken": Style("tekken", (TEKKEN_PATTERN,), ignore_merges=True, bos=True),
    "gpt-oss": Style("gpt-4o", (_O200K_PATTERN,), ignore_merges=True),  # Llama 4's too
    "phi-4-mini": Style("gpt-4o", (_O200K_PATTERN,), inverted=True),
    "deepseek-v3": Style("deepseek-v3", _DEEPSEEK_PATTERNS),
    "deepseek-coder": Style("deepseek-coder", _CODER_PATTERNS, digits=True),
}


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
    lines = [b"%s %d\n" % (b64encode(token), rank) for rank, token in enumerate(_ranked(ranks, "llama-bpe"))]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(b"".join(lines))


def write_tekken(folder: Path, size: int) -> None:
    """Mistral's tekken.json with `size` ids, of which the first 10 are special. As in theirs, some ranks are spare."""
    specials = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    document = {
        "config": {"pattern": TEKKEN_PATTERN, "default_vocab_size": size, "default_num_special_tokens": 10},
        "vocab": [{"rank": n, "token_bytes": b64encode(t).decode()} for n, t in enumerate(_ranked(size, "tekken"))],
        "special_tokens": [{"rank": n, "token_str": token, "is_control": True} for n, token in enumerate(specials)],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tekken.json").write_text(json.dumps(document))


def write_gemma(folder: Path, size: int, tab_for_byte: bool = False) -> None:
    """Gemma's kind of tokenizer with `size` ids (at least 301): pad 0, eos 1, bos 2, and <end_of_turn> 5.

    Runs of spaces and of newlines are added tokens. Gemma 2 has a tab in place of that byte's piece.
    """
    from transformers import GemmaTokenizer
    from transformers.tokenization_utils_base import generate_merges

    runs = ["\n", "\n\n", "▁▁", "▁▁▁", "▁▁▁▁"]
    turns = ["<start_of_turn>", "<end_of_turn>"]
    ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>", "bos_piece": "<bos>"}
    options = {"add_dummy_prefix": False, "allow_whitespace_only_pieces": False, "character_coverage": 0.98}
    model = _sentencepiece(vocab_size=size, user_defined_symbols=(*turns, *runs), **ids, **options)
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    pieces = ["\t" if tab_for_byte and n == processor["<0x09>"] else processor.id_to_piece(n) for n in range(size)]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = generate_merges(vocab, {piece: processor.get_score(index) for piece, index in vocab.items()})
    tokenizer = GemmaTokenizer(vocab, merges, mask_token=None, extra_special_tokens=turns, add_bos_token=True)
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in runs])
    tokenizer.chat_template = GEMMA_TEMPLATE
    tokenizer.save_pretrained(folder)


def _ranked(count: int, style: str) -> list[bytes]:
    visible = [byte for byte in range(256) if chr(byte) in pre_tokenizers.ByteLevel.alphabet()]
    hidden = [byte for byte in range(256) if byte not in visible]
    byte_of = {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}
    return [bytes(map(byte_of.get, token)) for token in json.loads(_byte_bpe(count + 2, style, 0))["model"]["vocab"]]


def _corpus(words: int, seed: int) -> list[str]:
    """Lines of made-up words, with the digits, spaces and apostrophes that tell splitting rules apart."""
    rng = random.Random(seed)
    weights = [rng.random() ** 2 + 0.05 for _ in string.ascii_lowercase]
    extras = ["1234567", "  12", "I'LL", "    x", "é", "日本", "();\r\n"]

    def word() -> str:
        return "".join(rng.choices(string.ascii_lowercase, weights, k=rng.randint(2, 9)))

    return [" ".join([*(word() for _ in range(10)), rng.choice(extras)]) for _ in range(words // 10)]


@cache
def _byte_bpe(size: int, name: str, seed: int) -> str:
    style = STYLES[name]
    behavior = "removed" if style.inverted else "isolated"
    steps = [pre_tokenizers.Split(Regex(pattern), behavior, invert=style.inverted) for pattern in style.patterns]
    steps += [pre_tokenizers.Digits(individual_digits=True)] if style.digits else []
    tokenizer = Tokenizer(models.BPE(ignore_merges=style.ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(False, use_regex=not style.patterns)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    if style.nfc:
        tokenizer.normalizer = normalizers.NFC()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size - 2, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_corpus(size + 500, seed), trainer)
    tokenizer.add_special_tokens([BOS, EOS])
    if style.bos:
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
    options = {key: list(value) if isinstance(value, tuple) else value for key, value in options.items()}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_corpus(1000, 0)), model_writer=model, num_threads=1, minloglevel=2, **llama | options
    )
    return model.getvalue()
