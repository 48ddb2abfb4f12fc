"""The ways that byte-level tokenizers split text before merging, under llama.cpp's names for them."""

from typing import Any, NamedTuple

Step = dict[str, Any]  # one stage of a pipeline, as tokenizer.json spells it

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
NFC: Step = {"type": "NFC"}


class Rule(NamedTuple):
    steps: list[Step]
    whole_words: bool = False  # a word that is a token is taken without merging
    normalizer: Step | None = None  # llama.cpp applies none


def byte_level(use_regex: bool) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def _by_pattern(pattern: str) -> list[Step]:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, byte_level(use_regex=False)]


RULES = {
    "gpt-2": Rule([byte_level(use_regex=True)]),
    "smollm": Rule([{"type": "Digits", "individual_digits": True}, byte_level(use_regex=True)]),
    "llama-bpe": Rule(_by_pattern(LLAMA3_PATTERN), whole_words=True),
    "qwen2": Rule(_by_pattern(LLAMA3_PATTERN.replace("{1,3}", "")), normalizer=NFC),
}
SYNONYMS = {
    "phi-2": "gpt-2",
    "starcoder": "smollm",
    "llama3": "llama-bpe",
    "llama-v3": "llama-bpe",
    "deepseek-r1-qwen": "qwen2",
}


def recognise(steps: list[Step], normalizers: list[Step], whole_words: bool) -> str | None:
    """The name of the rule that a tokenizer.json defines, if it is one of ours."""
    # Old files leave `use_regex` to its default, and offsets do not touch ids.
    steps = [
        {"use_regex": True, **step, "trim_offsets": True} if step.get("type") == "ByteLevel" else step for step in steps
    ]
    for name, rule in RULES.items():
        if (steps, whole_words) == (rule.steps, rule.whole_words) and normalizers in ([], [rule.normalizer]):
            return name
    return None
