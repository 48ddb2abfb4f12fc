"""The ways that byte-level tokenizers split text before merging, under llama.cpp's names for them."""

from typing import Any, NamedTuple

Step = dict[str, Any]  # one stage of a pipeline, as tokenizer.json spells it

NFC: Step = {"type": "NFC"}

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_word(digits: str, mark: str = "") -> str:
    letter = rf"[\p{{L}}{mark}]" if mark else r"\p{L}"
    return rf"{_CONTRACTION}|{_LEAD}{letter}+|{digits}| ?[^\s\p{{L}}{mark}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


LLAMA3_PATTERN = _by_word(_DIGITS)
TEKKEN_PATTERN = _by_case(_DIGIT)
_O200K = _by_case(_DIGITS, f"{_CONTRACTION}?")
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_V3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)

# Other spellings that match the same text, each with the one that the patterns above use.
_SPELLINGS = {
    "\r": r"\r",
    "\n": r"\n",
    r"\"": '"',
    r"\/": "/",
    r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _CONTRACTION,
    r"'(?i:[sdmt]|ll|ve|re)|": f"{_CONTRACTION}|",
    r"'(?:[sdmt]|ll|ve|re)|": "'s|'t|'re|'ve|'m|'ll|'d|",
    r"]?+\p{L}": r"]?\p{L}",
    r"]++[\r\n]*": r"]+[\r\n]*",
    r"\s*[\r\n]|": r"\s*[\r\n]+|",
    r"|\p{N}{1}|": f"|{_DIGIT}|",
}


def byte_level(use_regex: bool, add_prefix_space: bool = False) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


def split(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


class Rule(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the parts that the one before left
    whole_words: bool = False  # llama.cpp takes a word that is a token without merging
    nfc: bool = False  # the models of this name compose accents first, which llama.cpp never does

    def pre_tokenizer(self, add_prefix_space: bool = False) -> Step:
        is_built_in = self.patterns[-1] == _GPT2
        splits = map(split, self.patterns[:-1] if is_built_in else self.patterns)
        return {"type": "Sequence", "pretokenizers": [*splits, byte_level(is_built_in, add_prefix_space)]}

    @property
    def goes_by_case(self) -> bool:
        return _UPPER in self.patterns[-1]


# The first name of each row is the one that we write.
_NAMES = {
    Rule((_GPT2,)): (
        "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 jais trillion granite-docling modern-bert roberta-bpe "
        "jina-de jina-es jina-v1-en jina-v2-code jina-v2-de jina-v2-es"
    ),
    Rule((_GPT2,), nfc=True): "olmo mpt",
    Rule((_DIGIT, _GPT2)): "smollm starcoder refact codeshell exaone minerva-7b",
    Rule((_DIGIT, _GPT2), nfc=True): "command-r",
    Rule(
        (LLAMA3_PATTERN,), whole_words=True
    ): "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano",
    Rule((LLAMA3_PATTERN,)): "dbrx smaug-bpe glm4 chatglm-bpe",
    Rule((_by_word(_DIGIT),), nfc=True): "qwen2 deepseek-r1-qwen kormo megrez f2llmv2",
    Rule((_by_word(_DIGIT),)): "stablelm2 hunyuan solar-open grok-2",
    Rule((_by_word(_DIGIT, r"\p{M}"),), nfc=True): "qwen35",
    Rule((TEKKEN_PATTERN,), whole_words=True): "tekken",
    Rule((_O200K,)): "gpt-4o llama4 kanana2 minimax-m2",
    Rule((r"\d{1,3}(?=(?:\d{3})*\b)", _O200K)): "tiny_aya",
    Rule(_DEEPSEEK_V3): "deepseek-v3 hunyuan-dense joyai-llm",
    Rule(_DEEPSEEK_CODER): "deepseek-coder",
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
# llama.cpp loads these too, but we have no definition of them.
OTHER_NAMES = (
    "default", "afmoe", "bailingmoe", "bailingmoe2", "bloom", "chameleon", "deepseek-llm", "exaone-moe", "falcon",
    "gemma4", "gpt3-finnish", "jais-2", "kimi-k2", "llada-moe", "poro-chat", "sarvam-moe", "seed-coder", "superbpe",
    "viking", "youtu",
)  # fmt: skip


def _pattern(step: Step, is_only: bool) -> str | None:
    if (step.get("type"), step.get("individual_digits")) == ("Digits", True):
        return _DIGIT
    # A rule's only pattern matches every character, so dropping what it does not match drops nothing.
    isolating = [("Isolated", False), ("Isolated", True), *([("Removed", True)] if is_only else [])]
    if step.get("type") != "Split" or (step.get("behavior"), step.get("invert", False)) not in isolating:
        return None
    if not isinstance(step.get("pattern"), dict) or not isinstance(pattern := step["pattern"].get("Regex"), str):
        return None
    for other, usual in _SPELLINGS.items():
        pattern = pattern.replace(other, usual)
    return pattern


def recognise(steps: list[Step], whole_words: bool, nfc: bool) -> str | None:
    """The name of the rule that splits text as these steps do, a prefix space aside. Of several, the nearest."""
    *splits, last = steps
    if last.get("type") != "ByteLevel":
        return None
    built_in = [_GPT2] if last.get("use_regex", True) else []
    patterns = (*(_pattern(step, len(splits) == 1 and not built_in) for step in splits), *built_in)
    names = [name for name, rule in RULES.items() if rule.patterns == patterns]
    return min(names, key=lambda name: (RULES[name].whole_words != whole_words, RULES[name].nfc != nfc), default=None)
