"""Markdown in which the text of users and of checkpoints stays text."""

import re


def text(words: object) -> str:
    """One line with no markup. An underscore within a word is none, and reads better unescaped."""
    line = " ".join(str(words).split())
    return re.sub(r"[\\`*\[\]<>&|~$#]|(?<![^\W_])_|_(?![^\W_])|^[-+]", r"\\\g<0>", line)


def code_block(code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}\n{code.strip()}\n{fence}"


def table(rows: dict[str, object]) -> str:
    return "\n".join(["| | |", "|---|---|", *(f"| {name} | {text(value)} |" for name, value in rows.items())])
