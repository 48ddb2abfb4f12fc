"""How a tokenizer.json marks spaces in the manner of SentencePiece. Libraries have spelled this in several ways."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ckptflow.tokenizer.splitting import Step
from ckptflow.tokenizer.vocabulary import SPACE

MARK_SPACES: Step = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_PREPEND: Step = {"type": "Prepend", "prepend": SPACE}
_DOUBLE_FIRST: Step = {"type": "Replace", "pattern": {"Regex": rf"\A{SPACE}"}, "content": SPACE * 2}


class Marking(NamedTuple):
    prefix: bool  # the text is given a leading space
    irregular: bool  # but not always after an added token, or before another space
    whole_pieces: list[str]  # SentencePiece's user-defined pieces, which are never merged


def recognise(normalizers: list[Step], splitters: list[Step], tokens: Collection[str], whole: bool) -> Marking | None:
    """None if the steps do more than mark spaces. `whole` is the model's `ignore_merges`."""
    if MARK_SPACES in normalizers:  # Gemma then splits at the spaces, of which none is left
        splitters = [step for step in splitters if step.get("pattern") != {"String": " "} or step.get("invert")]
    whole_pieces = _listed_pieces(splitters[-1], tokens) if splitters else []
    splitters = splitters[:-1] if whole_pieces else splitters
    if whole and not whole_pieces:
        return None
    if not splitters:
        if normalizers not in ([MARK_SPACES], [_PREPEND, MARK_SPACES], [MARK_SPACES, _PREPEND]):
            return None
        return Marking(_PREPEND in normalizers, _PREPEND in normalizers and bool(whole_pieces), whole_pieces)
    step, *others = splitters
    if others or (step.get("type"), step.get("replacement")) != ("Metaspace", SPACE):
        return None
    # Splitting at spaces changes nothing unless a token spans one.
    if step.get("split", True) and any(SPACE in token[1:] for token in tokens):
        return None
    prefix = step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
    if normalizers in ([], [MARK_SPACES]):
        return Marking(prefix, prefix, whole_pieces)
    # Metaspace adds no space before another one. transformers makes up for that by doubling it.
    if normalizers == [MARK_SPACES, _DOUBLE_FIRST] and prefix:
        return Marking(True, step.get("prepend_scheme") == "first" or bool(whole_pieces), whole_pieces)
    return None


def _listed_pieces(step: Step, tokens: Collection[str]) -> list[str]:
    """The tokens that a step isolates, if it does nothing else."""
    pattern = step.get("pattern")
    if step.get("behavior") != "Isolated" or not isinstance(pattern, dict):
        return []
    regex = str(pattern.get("Regex"))
    pieces = [re.sub(r"(?s)\\(.)", r"\1", part) for part in re.findall(r"(?s)(?:\\.|[^\\|])+", regex)]
    return pieces if "|".join(map(re.escape, pieces)) == regex and all(piece in tokens for piece in pieces) else []


def pipeline(prefix: bool, normalizers: Sequence[Step] = ()) -> Step:
    """The sections of a tokenizer.json that mark spaces, and restore them."""
    decoders = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(prefix), "stop": 0},
    ]
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*normalizers, *([_PREPEND] if prefix else []), MARK_SPACES]},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
