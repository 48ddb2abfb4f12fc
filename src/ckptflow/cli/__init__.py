"""The `ckptflow` command."""

from ckptflow.cli.commands import main

__all__ = ["main"]
