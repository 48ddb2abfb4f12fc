"""Markdown in which the text of users and of checkpoints stays text."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote


def text(words: object) -> str:
    """One line with no markup. An underscore within a word is none, and reads better unescaped."""
    line = " ".join(str(words).split())
    return re.sub(r"[\\`*\[\]<>&|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+]", r"\\\g<0>", line)


def code_block(code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}\n{code.rstrip()}\n{fence}"


def link(words: str, address: str) -> str:
    return f"[{text(words)}]({quote(address, safe='/:@#?=&%')})"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Of cells that are Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))
