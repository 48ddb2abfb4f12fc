"""Digests of everything that shapes each stage's output.

Any change to the code makes new plans, which is cheap. Weights are written again only if `plan_digest` changes.
"""

import ast
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from ckptflow.errors import own_errors
from ckptflow.records.digests import FileIdentity, new_digest
from ckptflow.records.documents import read_record
from ckptflow.records.manifest import Manifest, portable, tool_versions
from ckptflow.records.settings import Level, Overrides, Target
from ckptflow.workflow.home import HOME, PACKAGE
from ckptflow.workflow.state import Snapshot, digest, identify

if TYPE_CHECKING:
    from ckptflow.plan.index import Index
    from ckptflow.plan.output import Plan

# For each format and dtype, the digest of the weights that the engine makes of fixed models. A test keeps it current.
PINNED_OUTPUTS = PACKAGE / "workflow/pinned_outputs.json"

_VERIFYING = ("verification/", "stages/verify.py")
_INERT = ("cli/", "hub/", "workflow/", "api.py", "stages/upload.py", "stages/inspect.py")
_WRITING = ("containers/", "encodings/", "engine/", "values/")


@cache
def _modules() -> dict[str, Path]:
    return {path.relative_to(PACKAGE).as_posix(): path for path in sorted(PACKAGE.rglob("*.py"))}


@cache
def _code(*, verifying: bool) -> str:
    code = new_digest()
    for name, path in _modules().items():
        if name.startswith(_VERIFYING) == verifying and not name.startswith(_INERT):
            code.update(name.encode() + path.read_bytes())
    for stage in ("verify",) if verifying else ("download", "load", "remap", "save"):
        code.update((HOME / f"scripts/{stage}.py").read_bytes())
    return code.hexdigest()


@cache
@own_errors()
def _identity(path: str) -> FileIdentity:
    return identify({path: path})[path]


@cache
def _tools(format: str, dtype: str) -> object:
    return tool_versions(Target(format, dtype)), _pinned_output(format, dtype)


def _pinned_output(format: str, dtype: str) -> str | None:
    return read_record(PINNED_OUTPUTS, dict[str, str]).get(f"{format}/{dtype}")


def source_recipe(snapshot: Snapshot, overrides: Overrides) -> str:
    return digest(snapshot, overrides, _code(verifying=False))


def result_recipe(overrides: Overrides, target: Target) -> str:
    """All but the source. An imatrix that is missing is left for `remap` to name."""
    imatrix = _identity(target.imatrix) if target.imatrix and Path(target.imatrix).is_file() else target.imatrix
    tools = _tools(target.format, target.dtype)
    return digest(overrides, replace(target, imatrix=None), imatrix, tools, _code(verifying=False))


@cache
def check_recipe(level: Level, text: str | None) -> str:
    """Raises if the text cannot be read, which is better known before the conversion than after it."""
    from ckptflow.stages.options import parse_text

    parse_text(text, level)
    code = level != "none" and _code(verifying=True)
    return f"{level}-{digest(code, text and _identity(text))}"


def _engine(index: "Index", target: Target) -> str:
    """Changes when the engine may make other bytes of the same plan. What no pin covers is judged by its code."""
    from ckptflow.containers.stored import Stored

    is_plain = not target.imatrix and all(type(tensor) is Stored for tensor in index.model.stored.values())
    if is_plain and (pinned := _pinned_output(target.format, target.dtype)):
        return pinned
    modules = (path for name, path in _modules().items() if name.startswith(_WRITING))
    return digest([ast.dump(ast.parse(path.read_bytes())) for path in modules])  # which leaves out the comments


def plan_digest(index: "Index", plan: "Plan") -> str:
    """Two builds with equal digests, of sources with equal content, write the same files wherever the sources lie."""
    target, source = plan.target, index.source
    libraries = {name: version for name, version in tool_versions(target).items() if name != "ckptflow"}
    parts = (
        replace(plan, target=portable(target)),
        index.model.stored,
        (_engine(index, target), libraries),
        (Manifest.__struct_fields__, index.model.summary, index.overrides),
        (source.origin, source.tokenizer_origin, source.base_origin),
    )
    text = msgspec.json.encode(parts, order="deterministic")
    for name, path in source.checkpoint.files.items():
        text = text.replace(msgspec.json.encode(path), msgspec.json.encode(name))
    return new_digest(text).hexdigest()
