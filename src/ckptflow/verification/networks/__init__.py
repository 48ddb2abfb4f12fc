"""Each format as its own program reads it: config, tensor names and forward pass.

This repeats on purpose what `formats` knows, so that one mistake cannot pass on both sides.
"""

from importlib import import_module

from ckptflow.verification.networks.base import Network


def network_class(format: str, family: str) -> type[Network]:
    """Each format has a module of its name, imported on demand."""
    found: type[Network] = import_module(f"{__name__}.{format.replace('-', '_')}").NETWORKS[family]
    return found
