"""The licence that a model card declares."""

import re
from pathlib import Path

CARD = "README.md"
MAX_FRONT_MATTER_BYTES = 1 << 20


def read_license(card: Path) -> str | None:
    """None if the card has no readable licence: a README is no reason to refuse a checkpoint."""
    import yaml

    with card.open("rb") as file:
        start = file.read(MAX_FRONT_MATTER_BYTES)
    front_matter = re.match(rb"(?:\xef\xbb\xbf)?\s*---[ \t]*\r?\n(.*?)\n---", start, re.DOTALL)
    try:
        # BaseLoader builds only strings, lists and dicts.
        metadata = front_matter and yaml.load(front_matter[1], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return None
    match metadata:
        case {"license": str(name) | [str(name)]} if name not in ("", "null", "~"):
            return name
    return None
