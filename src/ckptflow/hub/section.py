"""What the model card says about one result."""

import re
import shlex

import msgspec

from ckptflow.formats import FORMATS
from ckptflow.formats.gguf.files import FILE as GGUF_FILE
from ckptflow.hub.markdown import code_block, table, text
from ckptflow.records.checkpoint import Origin
from ckptflow.records.manifest import Manifest
from ckptflow.records.settings import DEFAULT_SHARD_BYTES
from ckptflow.sources import parse_address
from ckptflow.verification.record import Record

TRANSFORMERS_FORMATS = {"hf", "gptj", "codegen"}
_LEVEL_MEANINGS = {"tensors": "tensors: stored values only, which cannot show a wrong mapping"}


def render_section(repo: str, manifest_name: str, manifest: Manifest, record: Record | None) -> str:
    """`record` is None for an earlier upload whose figures went with its card."""
    target = manifest.target
    gguf = next((name for name in manifest.files if name.endswith(".gguf")), None)
    facts = {
        "Source": _describe(manifest.source),
        "Tokenizer": manifest.tokenizer_source and _describe(manifest.tokenizer_source),
        "Licence": manifest.source.license or "not stated by the source",
        "Format": target.format,
        "dtype": target.dtype,
        "Size": f"{manifest.size:,} bytes",
        "Manifest": manifest_name,
        "Verification": _LEVEL_MEANINGS.get(manifest.verification, manifest.verification),
        **(_figures(record) if record else {}),
    }
    notes = dict.fromkeys([*manifest.notes, *(record.notes if record else ())])
    blocks = [
        f"## {text(gguf or f'{target.format}, {target.dtype}')}",
        table({name: value for name, value in facts.items() if value}),
        "\n".join(f"- {text(_without_folders(note))}" for note in notes),
        "### Load",
        *map(code_block, _loading(repo, manifest, gguf)),
        "### Reproduce",
        f"With ckptflow {text(manifest.tools['ckptflow'])}:",
        code_block(_command(manifest)),
    ]
    return "\n\n".join(filter(None, blocks))


def _describe(origin: Origin) -> str:
    if origin.commit:
        return f"{origin.address} at commit {origin.commit}"
    return origin.address or "local files, whose digests the manifest lists"


def _figures(record: Record) -> dict[str, object]:
    function, storage, drift = record.function, record.storage, record.drift
    figures: dict[str, object] = {"Verdict": _without_folders(record.verdict)}
    if function:
        figures["Logits before rounding"] = f"max error {function.max_error:.3g}, tolerance {function.tolerance:.3g}"
    if function and function.eps and function.eps_error:
        figures["Norm eps"] = f"amounts to {function.eps:.3g}, which leaves a logit error of {function.eps_error:.3g}"
    if storage:
        figures["Stored values"] = f"{storage.values:,} in {storage.tensors:,} tensors, read back bit for bit"
    if drift:
        figures["Drift from rounding"] = f"KL {drift.kl:.3g} nats, top-1 agreement {drift.top1:.1%}"
    return figures


def _without_folders(sentence: str) -> str:
    """Folder names may hold spaces, so everything from an absolute path's first slash to the last one goes."""
    return re.sub(r"""(?<![^\s'"`(=])~?/\S.*/""", "", sentence)


def _loading(repo: str, manifest: Manifest, gguf: str | None) -> list[str]:
    usage = FORMATS[manifest.target.format].usage
    if manifest.target.format in TRANSFORMERS_FORMATS:
        return [usage(repo, manifest.model)]
    folder = repo.partition("/")[2]
    fetch = shlex.join(["hf", "download", repo, *([gguf] if gguf else []), "--local-dir", folder])
    return [fetch, usage(folder, manifest.model).replace(f"/{GGUF_FILE}", f"/{gguf or GGUF_FILE}")]


def _command(manifest: Manifest) -> str:
    target = manifest.target
    words = ["ckptflow", "convert", _argument(manifest.source, "SOURCE"), "--to", target.format]
    words += ["--dtype", target.dtype, "--verify", manifest.verification]
    if manifest.tokenizer_source:
        words += ["--tokenizer", _argument(manifest.tokenizer_source, "TOKENIZER")]
    if target.max_shard_size != DEFAULT_SHARD_BYTES:
        words += ["--max-shard-size", str(target.max_shard_size)]
    for key, value in msgspec.to_builtins(manifest.overrides).items():
        words += ["--set", f"{key}={value}"]
    return shlex.join([*words, "-o", "converted"])


def _argument(origin: Origin, placeholder: str) -> str:
    if origin.address and origin.commit:
        return parse_address(origin.address).at(origin.commit)
    return origin.address or placeholder
