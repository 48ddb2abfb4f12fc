"""A model in terms that belong to no format: its parts, their settings and their tensors. Knows no file."""

from ckptflow.spec.model import Spec
from ckptflow.spec.settings import Settings

__all__ = ["Settings", "Spec"]
