"""The lines on a model card that a visitor copies: to run a result, and to make it again."""

import shlex
from collections.abc import Mapping

import msgspec

from ckptflow.formats import FORMATS
from ckptflow.formats.embedders import MODULES
from ckptflow.formats.gguf.modelfile import MODELFILE
from ckptflow.hub.markdown import code_block, text
from ckptflow.hub.names import model_and_label
from ckptflow.records.checkpoint import Origin
from ckptflow.records.manifest import Manifest
from ckptflow.sources import parse_address

_LOAD_FROM_THE_HUB = ("hf", "gptj", "codegen", "mlx")
_USUAL_CHOICES = ("Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")


def how_to_run(repo: str, manifests: Mapping[str, Manifest], generates: bool) -> list[str]:
    """Blocks of Markdown."""
    ggufs = {name: manifest for name, manifest in manifests.items() if manifest.target.format == "gguf"}
    blocks = [block for name in manifests.keys() - ggufs.keys() for block in _folder(repo, manifests[name])]
    return blocks + (_gguf(repo, ggufs, generates) if ggufs else [])


def _folder(repo: str, manifest: Manifest) -> list[str]:
    format, folder = manifest.target.format, repo.partition("/")[2]
    usage = FORMATS[format].usage
    if format not in _LOAD_FROM_THE_HUB:
        fetch = shlex.join(["hf", "download", repo, "--local-dir", folder])
        return [code_block(fetch), code_block(usage(folder, manifest))]
    if format == "mlx":
        command = shlex.join(["mlx_lm.generate", "--model", repo, "--prompt", "Hello"])
        return ["With mlx-lm (`pip install mlx-lm`):", code_block(command)]
    if MODULES in manifest.files:
        code = f"import sentence_transformers\n\nmodel = sentence_transformers.SentenceTransformer({repo!r})"
        return ["With sentence-transformers:", code_block(code)]
    needs = ", after `pip install compressed-tensors`" if manifest.target.dtype == "fp8" else ""
    return [f"With transformers{needs}:", code_block(f"import transformers\n\n{usage(repo, manifest)}")]


def _gguf(repo: str, manifests: Mapping[str, Manifest], generates: bool) -> list[str]:
    labels = {name: model_and_label(name)[1] for name in sorted(manifests)}
    name = next((name for usual in _USUAL_CHOICES for name in labels if labels[name] == usual), min(labels))
    model, label = model_and_label(name)
    parts = sorted(file for file in manifests[name].files if file.endswith(".gguf"))
    by_label = list(labels.values()).count(label) == 1
    where = ["-hf", f"{repo}:{label}"] if by_label else ["-hf", repo, "--hf-file", parts[0]]
    swap = f"{text(label)} with its type" if by_label else "the name"
    others = f" For another file, replace {swap}." if len(labels) > 1 else ""
    command = ["llama-cli", *where] if generates else ["llama-embedding", *where, "-p", "Hello"]
    blocks = [f"With llama.cpp, which downloads {text(parts[0])}.{others}", code_block(shlex.join(command))]
    if len(parts) > 1:  # Ollama reads no split file
        return blocks
    blocks += [
        "With Ollama:",
        code_block(shlex.join(["ollama", "run", f"hf.co/{repo}:{label if by_label else parts[0]}"])),
    ]
    if modelfile := next((file for file in manifests[name].files if file.endswith(MODELFILE)), None):
        fetch = shlex.join(["hf", "download", repo, parts[0], modelfile, "--local-dir", "."])
        create = shlex.join(["ollama", "create", model.lower(), "-f", modelfile])
        blocks += [
            "That lets Ollama choose a prompt format. To use this model's own, with its stop words and sampling "
            "settings, create it from its Modelfile:",
            code_block(f"{fetch}\n{create}"),
        ]
    return blocks


def convert_command(manifest: Manifest) -> str:
    target = manifest.target
    words = ["ckptflow", "convert", _argument(manifest.source, "SOURCE"), "--to", target.format]
    words += ["--dtype", target.dtype, "--verify", manifest.verification]
    options = {
        "--base": manifest.base_source and _argument(manifest.base_source, "BASE"),
        "--tokenizer": manifest.tokenizer_source and _argument(manifest.tokenizer_source, "TOKENIZER"),
        "--imatrix": target.imatrix and "IMATRIX",
        "--max-shard-size": target.given_shard_size,
        "--name": target.name,
    }
    words += [word for option, value in options.items() if value for word in (option, str(value))]
    for option, settings in (("--set", msgspec.to_builtins(manifest.overrides)), ("--card", target.card)):
        for key, value in settings.items():
            words += [option, f"{key}={','.join(map(str, value)) if isinstance(value, list) else value}"]
    return shlex.join([*words, "-o", "converted"])


def _argument(origin: Origin, placeholder: str) -> str:
    if origin.address and origin.commit:
        return parse_address(origin.address).at(origin.commit)
    return origin.address or placeholder
