"""LitGPT ignores chat templates. It wraps a prompt in one of its own styles, so we choose the one that fits."""

from pathlib import Path
from typing import NamedTuple

from ckptflow.plan.index import Index
from ckptflow.records.documents import read_mapping
from ckptflow.records.privacy import without_paths
from ckptflow.tokenizer.chat import USER, sample_prompt
from ckptflow.tokenizer.description import PROMPT_STYLE
from ckptflow.tokenizer.vocabulary import Vocabulary

_NEUTRAL_NAME = "converted"  # LitGPT changes a model's norms and prompt style for names that it knows


class _Style(NamedTuple):
    name: str  # of the class in litgpt.prompts
    turn: str  # the user's turn, and the start of the answer
    preamble: str = ""  # what the style puts before that


def _chat_ml(name: str, system: str) -> _Style:
    turn = f"<|im_start|>user\n{USER}<|im_end|>\n<|im_start|>assistant\n"
    return _Style(name, turn, f"<|im_start|>system\n{system}<|im_end|>\n" if system else "")


def _header(role: str) -> str:
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


_HELPFUL = "You are a helpful assistant."
# Among styles with the same turn, the first serves the templates that none of them matches whole.
STYLES = (
    _chat_ml("ChatML", ""),
    _chat_ml("SmolLM2", "You are a helpful AI assistant named SmolLM, trained by Hugging Face"),
    _chat_ml("Qwen2_5", f"You are Qwen, created by Alibaba Cloud. {_HELPFUL}"),
    _chat_ml("Qwen2_5_Math", "Please reason step by step, and put your final answer within \\boxed{}."),
    _chat_ml(
        "QwQ",
        "You are a helpful and harmless assistant. You are Qwen developed by Alibaba. You should think step-by-step.",
    ),
    _Style(
        "Llama3",
        f"{_header('user')}{USER}<|eot_id|>{_header('assistant')}",
        f"<|begin_of_text|>{_header('system')}{_HELPFUL}<|eot_id|>",
    ),
    _Style("CodeLlama", f"[INST] {USER} [/INST]"),
    _Style("Gemma", f"<start_of_turn>user\n{USER}<end_of_turn>\n<start_of_turn>model\n"),
    _Style("R1Base", f"<\uff5cUser\uff5c>{USER}<\uff5cAssistant\uff5c>"),
    _Style("Phi4", f"<|im_start|>user<|im_sep|>{USER}<|im_end|><|im_start|>assistant<|im_sep|>"),
    _Style("Phi3", f"<|user|>\n{USER}<|end|>\n<|assistant|>\n", f"<|system|>\n{_HELPFUL}<|end|>\n"),
    _Style("Phi4Mini", f"<|user|>{USER}<|end|><|assistant|>"),
    _Style(
        "Phi4MiniReasoning",
        f"<|user|>{USER}<|end|><|assistant|>",
        "<|system|>Your name is Phi, an AI math expert developed by Microsoft.<|end|>",
    ),
    _Style(
        "TinyLlama",
        f"<|user|>\n{USER}</s>\n<|assistant|>\n",
        "<|system|>\nYou are a friendly chatbot who always gives helpful, detailed, and polite answers.</s>\n",
    ),
    _Style("StableLMZephyr", f"<|user|>\n{USER}<|endoftext|>\n<|assistant|>\n"),
    _Style("OLMo", f"<|user|>\n{USER}\n<|assistant|>\n", "<|endoftext|>"),
    _Style(
        "Alpaca",
        f"### Instruction:\n{USER}\n\n### Response:\n",
        "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n",
    ),
    _Style("Platypus", f"### Instruction:\n\n{USER}\n\n### Response:\n"),
)


class Choice(NamedTuple):
    files: dict[str, bytes]
    notes: list[str]
    prompt: str = ""  # what the chosen style makes of a user's turn


def _source_name(index: Index) -> str:
    path = index.source.checkpoint.configs.get("model_config.yaml")
    if index.source.checkpoint.format != "litgpt" or path is None:
        return ""
    config = read_mapping(Path(path))
    return without_paths(str(config.get("name") or (config.get("hf_config") or {}).get("name") or ""))


def config_name(index: Index, norms_add_one: bool = False) -> str:
    """The `name` in model_config.yaml. With `Gemma` in it, LitGPT adds 1 to every norm's weights."""
    return _source_name(index) or (f"Gemma-{_NEUTRAL_NAME}" if norms_add_one else _NEUTRAL_NAME)


def choose(index: Index, vocabulary: Vocabulary, has_template: bool) -> Choice:
    tokenizer = index.tokenizer
    if path := tokenizer.files.get(PROMPT_STYLE):
        name = str(read_mapping(Path(path)).get("class_path")).removeprefix("litgpt.prompts.")
        return Choice({}, [], next((style.preamble + style.turn for style in STYLES if style.name == name), ""))
    is_styled_by_name = _source_name(index).removeprefix("Gemma-") not in ("", _NEUTRAL_NAME)
    if is_styled_by_name or not has_template:
        return Choice({}, [])
    if not (wanted := sample_prompt(tokenizer)):
        return Choice({}, ["the chat template could not be rendered for a question, so LitGPT gets no prompt style"])
    bos = (vocabulary.name(tokenizer.ids.bos) or "") if vocabulary.add_bos else ""
    exact = [style for style in STYLES if wanted.removeprefix(bos) == (style.preamble + style.turn).removeprefix(bos)]
    same_turn = [style for style in STYLES if style.turn in wanted]
    but_for_spaces = [style for style in STYLES if "".join(style.turn.split()) in "".join(wanted.split())]
    style = next(iter(exact + same_turn + but_for_spaces), None)
    if style is None:
        note = "LitGPT has no prompt style like this model's chat template, so apply the template to prompts yourself"
        return Choice({}, [note])
    note = (
        f"LitGPT will use its {style.name} prompt style, which marks the turns as the chat template does but differs "
        "in its system message or spacing; sys_prompt= sets another system message"
    )
    document = f"class_path: litgpt.prompts.{style.name}\n".encode()
    return Choice({PROMPT_STYLE: document}, [] if exact else [note], style.preamble + style.turn)
