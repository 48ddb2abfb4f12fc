"""The model card. Its last line is a digest of the rest, which shows whether a person has edited it."""

import re
from collections.abc import Collection, Mapping

import yaml

from ckptflow.hub.markdown import text
from ckptflow.hub.section import TRANSFORMERS_FORMATS, render_section
from ckptflow.records.digests import new_digest
from ckptflow.records.documents import to_json
from ckptflow.records.manifest import Manifest
from ckptflow.sources import parse_address
from ckptflow.verification.record import Record

_SEAL = "<!-- Written by ckptflow. Once edited, this card is left alone."


def is_generated(card: str) -> bool:
    return card == _sealed(card.rpartition(_SEAL)[0])


def render_card(
    repo: str,
    manifests: Mapping[str, Manifest],
    records: Mapping[str, Record],
    earlier_card: str,
) -> str:
    """One section for each manifest. An unchanged result keeps its section, and so its first figures."""
    earlier = dict(re.findall(r"^<!-- result (\w+) -->\n(.*?)\n<!-- end \1 -->$", earlier_card, re.M | re.S))
    blocks = [
        f"---\n{yaml.safe_dump(_metadata(manifests.values()))}---",
        f"# {text(repo.partition('/')[2])}",
        "Converted and verified with ckptflow.",
    ]
    for name in sorted(manifests):
        key = new_digest(to_json([name, manifests[name]])).hexdigest()
        section = earlier.get(key) or render_section(repo, name, manifests[name], records.get(name))
        blocks.append(f"<!-- result {key} -->\n{section}\n<!-- end {key} -->")
    return _sealed("\n\n".join(blocks) + "\n\n")


def _sealed(body: str) -> str:
    return f"{body}{_SEAL} {new_digest(body.encode()).hexdigest()} -->\n"


def _metadata(manifests: Collection[Manifest]) -> dict[str, object]:
    formats = {manifest.target.format for manifest in manifests}
    sources = [manifest.source for manifest in manifests]
    repos = [parse_address(source.address) for source in sources if source.kind == "hub" and source.address]
    base_models = sorted({repo.location for repo in repos if not repo.dataset})
    metadata = {
        "base_model": base_models[0] if len(base_models) == 1 else base_models,
        "library_name": "transformers" if formats & TRANSFORMERS_FORMATS else None,
        "license": _license_id({source.license and source.license.lower() for source in sources}),
        "tags": ["ckptflow", *sorted(formats)],
    }
    return {key: value for key, value in metadata.items() if value}


def _license_id(licenses: set[str | None]) -> str | None:
    """The Hub takes only its own ids here. Each section gives its source's licence as written."""
    first, *others = licenses
    return "other" if others or not re.fullmatch(r"[a-z0-9.-]*", first or "") else first
