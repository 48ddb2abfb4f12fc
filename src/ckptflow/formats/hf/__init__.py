"""Hugging Face folders. `hf` keeps the source's architecture; `gptj` and `codegen` choose one."""

from functools import partial

from msgspec.structs import replace

from ckptflow.architectures import ARCHITECTURES, gptj
from ckptflow.encodings.entries import FP8
from ckptflow.formats.base import Format
from ckptflow.formats.hf import folder
from ckptflow.formats.hf.loader import usage
from ckptflow.formats.hf.reading import read
from ckptflow.formats.hf.tokenizer import export
from ckptflow.formats.hf.writing import write
from ckptflow.formats.stating import obstacles_to, other_family
from ckptflow.spec import Spec


def obstacles(spec: Spec) -> list[str]:
    """Other formats can mix features that no one class of transformers has together."""
    architecture = ARCHITECTURES[spec.architecture]
    return obstacles_to(spec, architecture.hf, architecture.start)


def _obstacles_as(architecture: str, spec: Spec) -> list[str]:
    return other_family(spec, gptj.GPTJ.family) or obstacles(replace(spec, architecture=architecture))


HF = Format("hf", tuple(ARCHITECTURES), folder.claim, read, obstacles, write, export, usage, sharded=True)
GPTJ, CODEGEN = (
    HF._replace(name=name, architectures=("gptj", "codegen"), obstacles=partial(_obstacles_as, name))
    for name in ("gptj", "codegen")
)
HF = HF._replace(dtypes=(*HF.dtypes, FP8), holds_undeclared=True)
