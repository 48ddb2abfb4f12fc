"""Writes the table of routes into the pages that show it, from the declarations: `make docs`."""

import re
from collections.abc import Iterable
from pathlib import Path

from ckptflow.architectures import ARCHITECTURES
from ckptflow.formats import FORMATS

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs/formats.md")
_TABLE = re.compile(r"(<!-- routes: written by `make docs` -->\n).*?(<!-- end of routes -->)", re.DOTALL)


def _listed(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def routes() -> str:
    rows = ["| Format | Architectures | Dtypes |", "|---|---|---|"]
    for name, found in sorted(FORMATS.items(), key=lambda pair: (-len(pair[1].architectures), pair[0])):
        held = "Any that transformers loads" if found.holds_undeclared else _listed(sorted(found.architectures))
        rows.append(f"| `{name}` | {held} | {_listed(found.dtypes)} |")
    wrappers = sorted({wrapper for found in ARCHITECTURES.values() for wrapper in found.wrappers})
    return "\n".join(rows) + f"\n\nThe text model inside these multimodal ones converts too: {_listed(wrappers)}.\n"


def with_routes(page: Path) -> str:
    return _TABLE.sub(lambda match: match[1] + routes() + match[2], page.read_text())


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_routes(page))
