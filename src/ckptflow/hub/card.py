"""The model card. Its last line is a digest of the rest, which shows whether a person has edited it."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from ckptflow.hub.entries import entry, files_table
from ckptflow.hub.markdown import code_block, link, text
from ckptflow.hub.metadata import card_metadata
from ckptflow.hub.results import Outgoing
from ckptflow.hub.usage import how_to_run
from ckptflow.records.card import as_list, converted_card
from ckptflow.records.checkpoint import LEGAL, Origin
from ckptflow.records.digests import new_digest
from ckptflow.records.manifest import Manifest

_SEAL = "<!-- Written by ckptflow. Once edited, this card is left alone."
_FORMAT_NAMES = {
    "gguf": "GGUF",
    "mlx": "MLX",
    "hf": "Hugging Face",
    "litgpt": "LitGPT",
    "llmc": "llm.c",
    "meta": "Meta",
}
_RELATIONS = {"finetune": "a fine-tune of ", "merge": "a merge of ", "adapter": "a fine-tune of "}


def is_generated(card: str) -> bool:
    return card == _sealed(card.rpartition(_SEAL)[0])


def render_card(repo: str, results: Sequence[Outgoing], staying: Mapping[str, Manifest], earlier_card: str) -> str:
    """`staying` are the results in the repo that this upload does not replace."""
    entries = [entry(result.manifest_name, result.manifest, result.record, earlier_card) for result in results]
    entries += [entry(name, manifest, None, earlier_card) for name, manifest in staying.items()]
    entries.sort(key=lambda each: (each.size, each.name))
    manifests, metadata = {each.name: each.manifest for each in entries}, card_metadata(results, staying)
    prompts = [code_block(prompt) for prompt in dict.fromkeys(result.prompt for result in results) if prompt]
    generates = metadata.get("pipeline_tag") not in ("feature-extraction", "sentence-similarity", "text-ranking")
    sections = {
        "Files": files_table(entries),
        "How to run it": how_to_run(repo, manifests, generates),
        "Prompt format": prompts
        and ["The chat template, which comes with the model, puts a question like this:", *prompts],
        "Licence": [_licence(metadata, list(manifests.values()))],
        "How it was made": [_sources(list(manifests.values())), *(each.passage for each in entries)],
    }
    blocks = [
        f"---\n{yaml.safe_dump(metadata, allow_unicode=True)}---",
        f"# {text(repo.partition('/')[2])}",
        _introduction(metadata, list(manifests.values())),
        *(block for title, body in sections.items() if body for block in (f"## {title}", *body)),
    ]
    return _sealed("\n\n".join(blocks) + "\n\n")


def _sealed(body: str) -> str:
    return f"{body}{_SEAL} {new_digest(body.encode()).hexdigest()} -->\n"


def _introduction(metadata: Mapping[str, Any], manifests: Sequence[Manifest]) -> str:
    parents = " and ".join(link(name, f"https://huggingface.co/{name}") for name in as_list(metadata.get("base_model")))
    subject = _RELATIONS.get(metadata.get("base_model_relation", ""), "") + parents if parents else "a model"
    formats = sorted({_FORMAT_NAMES.get(each.target.format, each.target.format) for each in manifests})
    rounding = ", with its weights in FP8" * any(each.target.dtype == "fp8" for each in manifests)
    return (
        f"This is {subject} in the {' and '.join(formats)} format{rounding}. "
        "ckptflow converted it, and checked the result against its source."
    )


def _licence(metadata: Mapping[str, Any], manifests: Sequence[Manifest]) -> str:
    name = metadata.get("license_name") or metadata.get("license")
    if name == "other":
        cards = (converted_card(each.source, each.base_source, {}) for each in manifests)
        name = " and ".join(sorted({card.get("license", "not stated") for card in cards}))
    address = metadata.get("license_link", "")
    named = link(name, address) if name and address.startswith(("https://", "http://")) else text(name)
    files = sorted({file for each in manifests for file in each.files if LEGAL.fullmatch(file)})
    see = f" See {' and '.join(link(file, file) for file in files)}." * bool(files)
    return (f"The licence is {named}." if name else "The source's card names no licence.") + see


def _sources(manifests: Sequence[Manifest]) -> str:
    lines = (
        f"- {role}: {text(_describe(origin))}"
        for each in manifests
        for role, origin in (("Source", each.source), ("Base", each.base_source), ("Tokenizer", each.tokenizer_source))
        if origin
    )
    return "\n".join(dict.fromkeys(lines))


def _describe(origin: Origin) -> str:
    if origin.commit:
        return f"{origin.address} at commit {origin.commit}"
    return origin.address or "local files, whose digests the manifest lists"
