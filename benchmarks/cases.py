"""What is timed against what."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.measure import Command
from benchmarks.sources import CKPTFLOW, LLAMA_CPP, ROOT, Sources

Commands = dict[str, Command]
Case = Callable[[Sources], Commands]

LITGPT_PYTHON = ROOT / ".tools/litgpt/bin/python"
SNAKEMAKE = [CKPTFLOW.with_name("snakemake"), "--cores", "2"]
FIVE_DTYPES = ("bfloat16", "q8_0", "q6_k", "q5_k_m", "q4_k_m")
_OTHER_QUANTISATIONS = ("q8_0", "q4_0", "q3_k_m", "q4_k_s", "q5_k_s", "q5_k_m", "q6_k", "iq4_xs")
_READS_THE_SOURCE = ("litgpt_back", "plain_llmc")


def _peer(sources: Sources, peer: str, source: str, dtype: str, *options: object) -> Command:
    """A peer that cannot read the source's format gets the Hugging Face folder that it was made from."""
    original = source.partition(".")[0]
    if peer == "llama-quantize":
        model = sources.warm(f"{original}.gguf.native") / "model.gguf"
        return [LLAMA_CPP / peer, *options, model, "o.gguf", dtype, 2]
    path = sources.warm(source if peer in _READS_THE_SOURCE else original)
    python = LITGPT_PYTHON if peer.startswith("litgpt") else sys.executable
    python = os.environ.get("DEEPSPEED_PYTHON", python) if peer == "zero_to_fp32" else python
    asked = "bfloat16" if peer == "transformers" and dtype.startswith("q") else dtype
    return [python, ROOT / "benchmarks/peers.py", peer, path, ".", *([] if asked == "native" else [asked])]


def _convert(path: Path, to: str, dtype: str, level: str, *more: object) -> Command:
    return [CKPTFLOW, "convert", path, "--to", to, "--dtype", dtype, "--verify", level, *more, "-o", "out"]


def route(source: str, to: str, dtype: str, peers: str, sources: Sources, more: tuple[str, ...] = ()) -> Commands:
    commands = {peer: _peer(sources, peer, source, dtype) for peer in peers.split()}
    return {"ckptflow": _convert(sources.warm(source), to, dtype, "none", *more), **commands}


def verified(source: str, to: str, dtype: str, peers: str, sources: Sources) -> Commands:
    commands = route(source, to, dtype, peers, sources)
    default = _convert(sources(source), to, dtype, "full")
    return commands | {"ckptflow": default, "ckptflow, unverified": commands["ckptflow"]}


def with_imatrix(source: str, dtype: str, sources: Sources) -> Commands:
    imatrix = ("--imatrix", sources.imatrix(source))
    peer = _peer(sources, "llama-quantize", source, dtype, *imatrix)
    return {"ckptflow": _convert(sources.warm(source), "gguf", dtype, "none", *imatrix), "llama-quantize": peer}


def five_dtypes(source: str, sources: Sources) -> Commands:
    """Against the two that may be the slowest alone."""
    path, model = sources.warm(source), {"source": str(sources(source)), "to": {"gguf": FIVE_DTYPES}}
    return {
        **{f"ckptflow, {dtype} alone": _convert(path, "gguf", dtype, "full") for dtype in ("q4_k_m", "q5_k_m")},
        "ckptflow, all five": _convert(path, "gguf", ",".join(FIVE_DTYPES), "full"),
        "snakemake, all five": _workflow(sources.folder / "five", {"m": model}, "full"),
    }


def verify_alone(source: str, to: str, dtype: str, sources: Sources) -> Commands:
    paths = sources.warm(source), sources.warm(f"{source}.{to}.{dtype}")
    both = {"loading both": [sys.executable, ROOT / "benchmarks/peers.py", "compare_logits", *paths]}
    return {"ckptflow": [CKPTFLOW, "verify", *paths]} | (both if to == "hf" else {})


def _written(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def _workflow(folder: Path, models: dict[str, object], level: str = "none") -> Command:
    config = _written(folder / "config.json", json.dumps({"models": models, "verify": level}))
    return [*SNAKEMAKE, "--configfile", config, "-s", ROOT / "Snakefile", "convert_all"]


def workflow(source: str, peers: str, sources: Sources) -> Commands:
    model = {"source": str(sources(source)), "to": "lit-llama"}
    found = route(source, "lit-llama", "native", peers, sources)
    return found | {
        "ckptflow": _workflow(sources.folder / "workflow", {"m": model}),
        "ckptflow convert": found["ckptflow"],
    }


def nothing_to_do(sources: Sources) -> Commands:
    model = {"source": str(sources("tiny")), "to": ["hf", "meta"], "dtypes": ["float32", "float16"]}
    folder = sources.folder / "five hundred"
    ours = [*_workflow(folder, {f"m{n}": model for n in range(125)}), "--directory", folder]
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


def _verified(*rows: tuple[str, str, str, str]) -> dict[str, Case]:
    return {f"verified: {row[0]} → {row[1]} {row[2]}": partial(verified, *row) for row in rows}


SUITES: dict[str, dict[str, Case]] = {
    "default": _verified(
        ("llama", "hf", "native", "transformers"),
        ("llama-bin", "hf", "bfloat16", "transformers"),
        ("llama", "gguf", "q8_0", "transformers"),
        ("llama+lora", "hf", "native", "peft"),
        ("experts", "hf", "native", "transformers"),
        ("experts", "hf", "float16", "transformers"),
        ("experts", "gguf", "q8_0", "transformers"),
        ("llama", "gguf", "q4_k_m", "llama-quantize"),
    ),
    "quantised": {
        **_routes(*(("llama", "gguf", dtype, "llama-quantize") for dtype in _OTHER_QUANTISATIONS)),
        "with an imatrix: llama → gguf q4_k_m": partial(with_imatrix, "llama", "q4_k_m"),
        **_routes(("llama", "mlx", "4bit", "mlx_lm"), ("llama", "hf", "fp8", "compressed_tensors")),
    },
    "training": _routes(
        ("llama+dcp", "hf", "native", "dcp_to_torch_save"),
        ("llama+zero", "hf", "native", "zero_to_fp32"),
        ("llama+fp8", "hf", "bfloat16", "transformers_fp8"),
    ),
    "original": _routes(
        ("llama-bin", "lit-llama", "native", "plain_lit_llama transformers litgpt"),
        ("llama1-bin", "lit-llama", "native", "plain_lit_llama"),
        ("codegen-bin", "gptj", "native", "plain_gptj transformers"),
        ("gpt2.llmc.native", "hf", "native", "plain_llmc transformers"),
    ),
    "routes": _routes(
        ("llama", "litgpt", "native", "transformers litgpt"),
        ("llama", "meta", "native", "transformers"),
        ("llama", "gguf", "bfloat16", "transformers gguf"),
        ("experts", "gguf", "native", "transformers"),
        ("gpt2", "llmc", "native", "transformers"),
        ("llama.litgpt.native", "hf", "native", "transformers litgpt_back"),
        ("llama.meta.native", "hf", "native", "transformers", "--set=context=2048"),
        ("llama.lit-llama.native", "hf", "native", "transformers", "--set=heads=16"),
        ("llama.gguf.native", "hf", "native", "transformers"),
        ("codegen-bin.gptj.native", "codegen", "native", "transformers"),
    ),
    "casts": _routes(
        ("llama", "litgpt", "float16", "transformers litgpt"),
        ("llama", "hf", "float32", "transformers"),
        ("llama.gguf.q8_0", "hf", "float16", "transformers"),
    ),
    "small": _verified(
        ("tiny", "lit-llama", "native", "plain_lit_llama"),
        ("real-gpt2", "llmc", "bfloat16", "transformers"),
        ("smollm2", "gguf", "q8_0", "transformers"),
    ),
    "untuned": _verified(
        ("qwen3", "gguf", "q6_k", "llama-quantize"),
        ("qwen3", "hf", "native", "transformers"),
        ("gpt2-large", "llmc", "native", "transformers"),
    ),
    "verify": {
        "verify: llama, hf native": partial(verify_alone, "llama", "hf", "native"),
        "verify: llama-bin, hf bfloat16": partial(verify_alone, "llama-bin", "hf", "bfloat16"),
        "verify: wide-vocabulary, gguf q8_0": partial(verify_alone, "wide-vocabulary", "gguf", "q8_0"),
        "verify: wide-2, gguf q4_0": partial(verify_alone, "wide-2", "gguf", "q4_0"),
    },
    "interfaces": {
        "snakemake: llama-bin → lit-llama": partial(workflow, "llama-bin", ""),
        "five dtypes of llama": partial(five_dtypes, "llama"),
        "nothing to do, 500 results": nothing_to_do,
        "start-up": start_up,
    },
    "7b": {
        "snakemake: llama-7b → lit-llama": partial(workflow, "llama-7b", "transformers"),
        **_verified(("llama-7b", "hf", "native", "transformers"), ("llama-7b", "gguf", "q8_0", "")),
    },
}
