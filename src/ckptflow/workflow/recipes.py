"""Everything that shapes each stage's output, as text that is equal exactly when the output would be."""

from functools import cache

import msgspec

from ckptflow.records.digests import new_digest
from ckptflow.records.manifest import tool_versions
from ckptflow.records.settings import Level, Target
from ckptflow.sources import fingerprint
from ckptflow.workflow.home import HOME, PACKAGE
from ckptflow.workflow.matrix import Model
from ckptflow.workflow.places import DIGESTS

_CHECKING = ("verification/", "stages/verify.py")
_INERT = ("cli/", "hub/", "workflow/", "api.py", "stages/upload.py", "stages/inspect.py")


@cache
def _code(*, checking: bool) -> str:
    digest = new_digest()
    for path in sorted(PACKAGE.rglob("*.py")):
        name = path.relative_to(PACKAGE).as_posix()
        if name.startswith(_CHECKING) == checking and not name.startswith(_INERT):
            digest.update(name.encode() + path.read_bytes())
    for stage in ("verify",) if checking else ("download", "load", "remap", "save"):
        digest.update((HOME / f"scripts/{stage}.py").read_bytes())
    return digest.hexdigest()[:16]


def _text(**fields: object) -> str:
    return msgspec.json.encode(fields, order="deterministic").decode()


def model_recipe(model: Model) -> str:
    """Raises if the source cannot be read."""
    content = fingerprint(model.source, model.tokenizer, DIGESTS)
    return _text(source=content, overrides=model.overrides, code=_code(checking=False))


def build_recipe(model_recipe: str, target: Target) -> str:
    return _text(model=msgspec.Raw(model_recipe), target=target, tools=tool_versions(target))


def check_recipe(build_recipe: str, level: Level) -> str:
    return _text(build=msgspec.Raw(build_recipe), level=level, code=level != "none" and _code(checking=True))
