"""How a format states a model: its config keys as rows, and the refusals that follow from them."""

from ckptflow.bindings.binding import Binding, Fold, Left
from ckptflow.bindings.keys import Fixed, Has, Ignored, Key, Only, Require, UnhandledError, implied

__all__ = ["Binding", "Fixed", "Fold", "Has", "Ignored", "Key", "Left", "Only", "Require", "UnhandledError", "implied"]
