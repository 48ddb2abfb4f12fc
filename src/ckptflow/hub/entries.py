"""What the model card says about one result: a row of its table, and a passage on how it was made."""

import re
from collections.abc import Sequence

import msgspec

from ckptflow.hub.markdown import code_block, link, table, text
from ckptflow.hub.names import model_and_label
from ckptflow.hub.usage import convert_command
from ckptflow.records.digests import new_digest
from ckptflow.records.documents import to_json
from ckptflow.records.manifest import Manifest
from ckptflow.records.privacy import without_paths
from ckptflow.records.units import readable_size
from ckptflow.verification.record import Record

_WEIGHT_SUFFIXES = (".gguf", ".safetensors", ".pth", ".bin")


class Figures(msgspec.Struct, frozen=True, omit_defaults=True):
    """Kept in a comment on the card, since the repo holds no verification record."""

    weights: int | None = None
    kl: float | None = None
    top1: float | None = None
    tokens: int | None = None


class Entry(msgspec.Struct, frozen=True):
    name: str  # of its manifest
    manifest: Manifest
    figures: Figures
    passage: str

    @property
    def weight_files(self) -> list[str]:
        return _weight_files(self.manifest)

    @property
    def size(self) -> int:
        return sum(self.manifest.files[file].size for file in self.weight_files)

    @property
    def label(self) -> str:
        return model_and_label(self.name)[1] if self.manifest.target.format == "gguf" else self.manifest.target.dtype


def entry(name: str, manifest: Manifest, record: Record | None, earlier_card: str) -> Entry:
    """An unchanged result keeps its old text, and so its first figures. An earlier one has no record."""
    key = new_digest(to_json([name, manifest])).hexdigest()
    figures = _figures(record)
    if kept := re.search(rf"^<!-- result {key} (\{{.*?\}}) -->\n.*?\n<!-- end {key} -->$", earlier_card, re.M | re.S):
        earlier = msgspec.json.decode(kept[1], type=Figures)
        if not record or earlier.tokens == figures.tokens:  # or else drift was measured on another text
            return Entry(name, manifest, earlier, kept[0])
    opening = f"<!-- result {key} {msgspec.json.encode(figures).decode()} -->"
    return Entry(name, manifest, figures, f"{opening}\n{_passage(name, manifest, record)}\n<!-- end {key} -->")


def files_table(entries: Sequence[Entry]) -> list[str]:
    """The table, and the sentences that explain it."""
    blocks = [table(["File", "Type", "Size", "Bits per weight", "KL", "Top-1"], map(_row, entries))]
    if counts := sorted({each.figures.tokens for each in entries if each.figures.tokens}):
        blocks.append(
            f"KL and top-1 show what rounding cost, on {' or '.join(f'{count:,}' for count in counts)} tokens of text. "
            "KL is the mean divergence from the source's predictions in nats, where 0 is no loss. "
            "Top-1 is how often both pick the same next token."
        )
    if any(each.figures.kl is None for each in entries):
        blocks.append("A dash means that the figure was not measured on text.")
    return blocks


def _weight_files(manifest: Manifest) -> list[str]:
    return sorted(file for file in manifest.files if file.endswith(_WEIGHT_SUFFIXES) and "/" not in file)


def _figures(record: Record | None) -> Figures:
    weights = record.storage.values if record and record.storage else None
    drift = record and record.drift
    if not drift or drift.sample == "random":  # which predicts nothing about text
        return Figures(weights)
    return Figures(weights, drift.kl, drift.top1, drift.count)


def _row(entry: Entry) -> list[str]:
    (first, *more), figures = entry.weight_files, entry.figures
    return [
        link(first, first) + f" and {len(more)} more" * bool(more),
        text(entry.label),
        readable_size(entry.size),
        f"{8 * entry.size / figures.weights:.2f}" if figures.weights else "–",
        "–" if figures.kl is None else f"{figures.kl:.2g}",
        "–" if figures.top1 is None else f"{figures.top1:.1%}",
    ]


def _passage(name: str, manifest: Manifest, record: Record | None) -> str:
    facts = [f"Verification: {without_paths(record.verdict) if record else manifest.verification}"]
    if manifest.verification == "tensors":
        facts.append("Only the stored values were checked, which cannot show a wrong mapping")
    facts += map(without_paths, dict.fromkeys([*manifest.notes, *(record.notes if record else ())]))
    blocks = [
        f"### {text(_weight_files(manifest)[0])}",
        "\n".join(f"- {text(fact)}" for fact in facts),
        f"{link(name, name)} lists the digests. To make it again with ckptflow {text(manifest.tools['ckptflow'])}:",
        code_block(convert_command(manifest)),
    ]
    return "\n\n".join(blocks)
