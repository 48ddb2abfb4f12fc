"""The names of formats and dtypes as people type them, and the true answer to a real name that ckptflow lacks."""

import re

from ckptflow.containers.dtypes import FLOATS
from ckptflow.errors import CkptflowError, InputError, RefusalError, unknown
from ckptflow.formats import FORMATS
from ckptflow.formats.base import Format

DTYPES = ("native", *dict.fromkeys(dtype for found in FORMATS.values() for dtype in found.dtypes))


def _bare(word: object) -> str:
    return re.sub(r"[-_.\s]", "", str(word).strip().lower().removeprefix("torch."))


_FORMAT_SPELLINGS = {_bare(name): name for name in FORMATS} | {"huggingface": "hf"}
_DTYPE_SPELLINGS = {
    **{_bare(name): name for name in DTYPES},
    **{_bare(name[:-2]): name for name in DTYPES if name.endswith("_k_m")},  # as llama-quantize takes them
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
}

# The patterns below match names without their separators.
_READERS = {
    "gguf": "ollama|llamacpp|lmstudio|koboldcpp|llamafile|gpt4all|jan",
    "hf": "transformers|vllm|sglang|tgi|peft|trl|unsloth|axolotl",
    "mlx": "mlxlm",
}
_ADVICE = {
    "ggml|ggjt": "is the format that GGUF replaced; use the format gguf",
    "safetensors?": "is a kind of file that several formats use; for transformers' folder of them, use the format hf",
    "pytorch|torch|pth?|bin": "is a kind of file that several formats use; choose hf, litgpt, lit-llama or meta",
    r"llama\d*": "is a model, not a format; use meta for Meta's code, gguf for llama.cpp, or hf for transformers",
}
_OTHER_FORMATS = (
    "onnx|tensorrt(llm)?|trt(llm)?|openvino|coreml|tflite|litert|executorch|mlc(llm)?|ctranslate2|ct2|megatron(lm)?"
    "|nemo|jax|flax|tensorflow|tf|keras|torchscript|torchtune|deepspeed|fsdp|dcp"
)
_OTHER_SCHEMES = (
    r"(auto)?(awq|gptq)|exl[23]|exllama(v[23])?|bnb|bitsandbytes|nf4|hqq|aqlm|marlin|autoround|quanto|w\d+a\d+"
)
_GGUF_TYPES = r"(ud)?(q[1-8]([01]|k(s|m|l|xl)?)|iq[1-4](xxs|xs|s|m|nl)|tq[12]0)|mxfp4moe"
_WIDTHS = r"(?:u?int|i|q|fp|f|float|mxfp|nvfp)([1-8])(?:e\dm\d\w*)?|([1-8])bits?"
_OTHER_NUMBERS = r"(float|fp|f)64|double|tf32|u?int(16|32|64)|(16|32)bits?"


def parse_format(word: object) -> str:
    bare = _bare(word)
    if name := _FORMAT_SPELLINGS.get(bare):
        return name
    for name, programs in _READERS.items():
        if re.fullmatch(programs, bare):
            raise InputError(f"{word!r} is a program, not a format; it reads the format {name}")
    for pattern, advice in _ADVICE.items():
        if re.fullmatch(pattern, bare):
            raise InputError(f"{word!r} {advice}")
    if holders := _holders(_DTYPE_SPELLINGS.get(bare)):
        raise InputError(f"{word!r} is a dtype, not a format; give it as the dtype of {holders}")
    if re.fullmatch(f"{_OTHER_FORMATS}|{_OTHER_SCHEMES}", bare):
        raise InputError(f"ckptflow does not write {word}. Choose from: {', '.join(FORMATS)}")
    raise unknown("format", word, FORMATS)


def parse_dtype(word: object, format: Format) -> str:
    name = _DTYPE_SPELLINGS.get(_bare(word))
    if name and name in ("native", *format.dtypes):
        return name
    raise _not_held(word, name, format)


def _holders(dtype: str | None) -> str:
    return " or ".join(sorted(name for name, found in FORMATS.items() if dtype in found.dtypes))


def _bits(dtype: object) -> str | None:
    """Of a quantised type."""
    digit = re.search(r"(?<!\d)\d(?!\d)", str(dtype))
    return digit[0] if digit else None


def _not_held(word: object, known: str | None, format: Format) -> CkptflowError:
    bare, held = _bare(word), ", ".join(format.dtypes)
    if (bits := _bits(word)) and (alike := [dtype for dtype in format.dtypes if _bits(dtype) == bits]):
        held += f". Of those, {', '.join(alike)} {'has' if len(alike) == 1 else 'have'} about {bits} bits"
    if known:
        elsewhere = "" if known in FLOATS else f", which is a dtype of {_holders(known)}"
        return RefusalError(f"{format.name} cannot hold {known}{elsewhere}; it holds {held}")
    if bare in _FORMAT_SPELLINGS:
        return InputError(f"{word!r} is a format, not a dtype; {format.name} holds {held}")
    if re.fullmatch(_GGUF_TYPES, bare):
        return InputError(f"{word} is a GGUF type that ckptflow does not write; {format.name} holds {held}")
    if re.fullmatch(f"{_OTHER_SCHEMES}|{_WIDTHS}|{_OTHER_NUMBERS}", bare):
        return InputError(f"ckptflow writes no dtype called {word}; {format.name} holds {held}")
    return unknown("dtype", word, ("native", *format.dtypes))
