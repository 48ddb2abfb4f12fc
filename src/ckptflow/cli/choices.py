"""Help texts that list what the formats offer. Each is made when it is shown, so that the command starts quickly."""

from collections.abc import Callable
from typing import Any

import click


class LazyHelp(click.Option):
    def __init__(self, *declarations: Any, describe: Callable[[], str], **settings: Any) -> None:
        super().__init__(*declarations, **settings)
        self._describe = describe

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        self.help = self._describe()
        return super().get_help_record(ctx)


def formats() -> str:
    from ckptflow.formats import FORMATS

    return f"One of {', '.join(sorted(FORMATS))}."


def dtypes() -> str:
    from ckptflow.containers.dtypes import FLOATS
    from ckptflow.formats import FORMATS

    extras = {name: [dtype for dtype in found.dtypes if dtype not in FLOATS] for name, found in FORMATS.items()}
    sentences = (f" For {name} also {', '.join(dtypes)}." for name, dtypes in extras.items() if dtypes)
    several = "A list such as A,B writes DIR/A and DIR/B."
    return f"native (the default: as in the source), {', '.join(FLOATS)}.{''.join(sentences)} {several}"


def shard_sizes() -> str:
    from ckptflow.formats import FORMATS

    sharded = ", ".join(name for name, found in FORMATS.items() if found.sharded and name != "gguf")
    return f"The largest weight file. 5GB by default for {sharded}; gguf is split only if this is given."
