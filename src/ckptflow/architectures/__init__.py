"""One declaration for each architecture. Every module here is found by itself, so a new one is listed nowhere."""

from importlib import import_module
from pkgutil import iter_modules

from ckptflow.architectures.declaration import Architecture

_DECLARED = {
    found.name: found
    for module in iter_modules(__path__)
    for found in vars(import_module(f"{__name__}.{module.name}")).values()
    if isinstance(found, Architecture) and found.hf.name
}
# The plainest first: where a file's name fits several, the first that can state the model is taken.
ARCHITECTURES = {found.name: found for found in sorted(_DECLARED.values(), key=lambda found: found.lineage)}

__all__ = ["ARCHITECTURES", "Architecture"]
