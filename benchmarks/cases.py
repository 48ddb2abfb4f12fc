"""What is timed against what."""

import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.measure import Command
from benchmarks.sources import CKPTFLOW, ROOT, Sources

Commands = dict[str, Command]
Case = Callable[[Sources], Commands]

LITGPT_PYTHON, LLAMA_QUANTIZE = ROOT / ".tools/litgpt/bin/python", ROOT / ".tools/llama.cpp/bin/llama-quantize"
SNAKEMAKE = [CKPTFLOW.with_name("snakemake"), "--cores", "2"]
FIVE_EMPTY_JOBS = "".join(
    f'rule job{n}:\n    input: {[str(n - 1)] if n else []}\n    output: "{n}"\n    shell: "touch {{output}}"\n'
    for n in reversed(range(5))
)


def _peer(sources: Sources, peer: str, source: str, dtype: str) -> Command:
    """A peer that cannot read the source's format gets the Hugging Face folder that it was made from."""
    original = source.partition(".")[0]
    if peer == "llama-quantize":
        return [LLAMA_QUANTIZE, "--pure", sources.warm(f"{original}.gguf.native") / "model.gguf", "o.gguf", dtype, 2]
    path = sources.warm(source if peer in ("litgpt_back", "plain_llmc") else original)
    python = LITGPT_PYTHON if peer.startswith("litgpt") else sys.executable
    return [python, ROOT / "benchmarks/peers.py", peer, path, ".", *([] if dtype == "native" else [dtype])]


def _convert(path: Path, to: str, dtype: str, level: str, *more: str) -> Command:
    return [CKPTFLOW, "convert", path, "--to", to, "--dtype", dtype, "--verify", level, *more, "-o", "out"]


def route(source: str, to: str, dtype: str, peers: str, sources: Sources, more: tuple[str, ...] = ()) -> Commands:
    commands = {peer: _peer(sources, peer, source, dtype) for peer in peers.split()}
    path = sources.warm(source)
    return {"ckptflow": _convert(path, to, dtype, "none", *more), "cp": ["cp", "-r", path, "."], **commands}


def levels(source: str, to: str, dtype: str, sources: Sources) -> Commands:
    path, converted = sources.warm(source), sources.warm(f"{source}.hf.{dtype}")
    return {
        "ckptflow": _convert(path, to, dtype, "full"),
        "ckptflow, tensors": _convert(path, to, dtype, "tensors"),
        "ckptflow verify": [CKPTFLOW, "verify", path, converted],
        "transformers": _peer(sources, "transformers", source, dtype),
        "both models": [sys.executable, ROOT / "benchmarks/peers.py", "compare_logits", path, converted],
    }


def verify_alone(source: str, to: str, dtype: str, sources: Sources) -> Commands:
    return {"ckptflow": [CKPTFLOW, "verify", sources.warm(source), sources.warm(f"{source}.{to}.{dtype}")]}


def _written(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def _workflow(folder: Path, models: dict[str, object]) -> Command:
    config = _written(folder / "config.json", json.dumps({"models": models, "verify": "none"}))
    return [*SNAKEMAKE, "--configfile", config, "-s", ROOT / "Snakefile", "convert_all"]


def workflow(source: str, peers: str, sources: Sources) -> Commands:
    model = {"source": str(sources(source)), "to": "lit-llama"}
    found = route(source, "lit-llama", "native", peers, sources)
    return found | {
        "ckptflow": _workflow(sources.folder / "workflow", {"m": model}),
        "ckptflow convert": found["ckptflow"],
        "five empty jobs": [*SNAKEMAKE, "-s", _written(sources.folder / "workflow/five.smk", FIVE_EMPTY_JOBS)],
    }


def nothing_to_do(sources: Sources) -> Commands:
    model = {"source": str(sources("tiny")), "to": ["hf", "meta"], "dtypes": ["float32", "float16"]}
    folder = sources.folder / "hundred"
    ours = [*_workflow(folder, {f"m{n}": model for n in range(25)}), "--directory", folder]
    subprocess.run(list(map(str, ours)), check=True, capture_output=True)
    empty = _written(folder / "empty.smk", "rule all:\n    input: []\n")
    return {"ckptflow": ours, "empty workflow": [*SNAKEMAKE, "-s", empty]}


def start_up(sources: Sources) -> Commands:
    inspected = ("tiny", "real-gpt2", "smollm2", "smollm2.gguf.q8_0", "llama-bin")
    return {
        "import numpy": [sys.executable, "-c", "import numpy"],
        "ckptflow --help": [CKPTFLOW, "--help"],
        **{f"ckptflow inspect {name}": [CKPTFLOW, "inspect", sources(name)] for name in inspected},
    }


def _routes(*rows: tuple[str, ...]) -> dict[str, Case]:
    return {
        f"{source} → {to} {dtype}": partial(route, source, to, dtype, peers, more=tuple(more))
        for source, to, dtype, peers, *more in rows
    }


SUITES: dict[str, dict[str, Case]] = {
    "original": _routes(
        ("llama-bin", "lit-llama", "native", "plain_lit_llama transformers litgpt"),
        ("llama1-bin", "lit-llama", "native", "plain_lit_llama"),
        ("codegen-bin", "gptj", "native", "plain_gptj transformers"),
        ("gpt2.llmc.native", "hf", "native", "plain_llmc transformers"),
    ),
    "routes": _routes(
        ("llama", "hf", "native", "transformers"),
        ("llama", "litgpt", "native", "transformers litgpt"),
        ("llama", "meta", "native", "transformers"),
        ("llama", "gguf", "bfloat16", "transformers gguf"),
        ("gpt2", "llmc", "native", "transformers"),
        ("llama.litgpt.native", "hf", "native", "transformers litgpt_back"),
        ("llama.meta.native", "hf", "native", "transformers", "--set=context=2048"),
        ("llama.lit-llama.native", "hf", "native", "transformers", "--set=heads=16"),
        ("llama.gguf.native", "hf", "native", "transformers"),
        ("codegen-bin.gptj.native", "codegen", "native", "transformers"),
    ),
    "casts": _routes(
        ("llama-bin", "hf", "bfloat16", "transformers"),
        ("llama", "litgpt", "float16", "transformers litgpt"),
        ("llama", "hf", "float32", "transformers"),
        ("llama", "gguf", "q8_0", "gguf llama-quantize"),
        ("llama", "gguf", "q4_0", "gguf llama-quantize"),
        ("llama.gguf.q8_0", "hf", "float16", "transformers"),
    ),
    "small": _routes(
        ("tiny", "lit-llama", "native", "plain_lit_llama"),
        ("real-gpt2", "llmc", "bfloat16", "transformers"),
        ("smollm2", "litgpt", "native", "transformers"),
        ("smollm2", "gguf", "q8_0", "gguf llama-quantize"),
    ),
    "untuned": _routes(
        ("qwen3", "gguf", "q4_0", "llama-quantize"),
        ("qwen3", "hf", "native", "transformers"),
        ("gpt2-large", "llmc", "native", "transformers"),
    ),
    "verify": {
        "verified: llama → hf native": partial(levels, "llama", "hf", "native"),
        "verified: llama-bin → hf bfloat16": partial(levels, "llama-bin", "hf", "bfloat16"),
        "verify: smollm2, gguf q8_0": partial(verify_alone, "smollm2", "gguf", "q8_0"),
        "verify: wide-2, litgpt float16": partial(verify_alone, "wide-2", "litgpt", "float16"),
        "verify: wide-4, litgpt float16": partial(verify_alone, "wide-4", "litgpt", "float16"),
        "verify: wide-2, gguf q4_0": partial(verify_alone, "wide-2", "gguf", "q4_0"),
    },
    "interfaces": {
        "snakemake: llama-bin → lit-llama": partial(workflow, "llama-bin", ""),
        "nothing to do, 100 results": nothing_to_do,
        "start-up": start_up,
    },
    "7b": {
        "snakemake: llama-7b → lit-llama": partial(workflow, "llama-7b", "transformers litgpt"),
        **_routes(("llama-7b", "hf", "bfloat16", "")),
    },
}
