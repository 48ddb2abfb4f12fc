"""Each format as its own program reads it: native names and keys become a transformers config and its weights.

This repeats on purpose what `formats` and `architectures` know, so that one mistake cannot pass on both sides. Write a
reading from the source of the format's program, never from the declaration that it is to check.
"""

from importlib import import_module

from ckptflow.records.checkpoint import Checkpoint
from ckptflow.verification.readings.base import Opened, Opening


def open_checkpoint(checkpoint: Checkpoint, opening: Opening) -> Opened:
    """Each format has a module of its name here, with a function of this name."""
    module = import_module(f"{__name__}.{checkpoint.format.replace('-', '_')}")
    opened: Opened = module.open_checkpoint(checkpoint, opening)
    return opened
