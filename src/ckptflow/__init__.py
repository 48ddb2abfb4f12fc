"""Convert language-model checkpoints between formats, and prove each result right."""

from ckptflow.api import Conversion, convert, inspect, verify
from ckptflow.errors import CkptflowError, InputError, RefusalError, ResourceError, VerificationError
from ckptflow.version import __version__

__all__ = [
    "CkptflowError",
    "Conversion",
    "InputError",
    "RefusalError",
    "ResourceError",
    "VerificationError",
    "__version__",
    "convert",
    "inspect",
    "verify",
]
