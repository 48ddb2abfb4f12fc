"""The checkpoints that the cases read. Each is made on first use and kept."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
CKPTFLOW = Path(sys.executable).with_name("ckptflow")
LLAMA_CPP = ROOT / ".tools/llama.cpp/bin"
REAL = {"real-gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
_DOWNLOAD = [CKPTFLOW.with_name("hf"), "download", "--include", "*.json", "--include", "model.safetensors"]


class Sources:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __call__(self, name: str) -> Path:
        """`tiny`, a real model or a recipe of generate.py; NAME.FORMAT.DTYPE converts one, and NAME+KIND trains it."""
        if name == "tiny":
            return ROOT / "examples/golden/llama/hf"
        path, partial = self.folder / name, self.folder / f"{name}.partial"
        if not path.exists():
            if "." in name:
                original, format, dtype = name.split(".")
                make = [CKPTFLOW, "convert", self(original), "--to", format, "--dtype", dtype, "--verify=none", "-o"]
            elif "+" in name:
                original, kind = name.split("+")
                make = [sys.executable, "-m", "benchmarks.training", kind, self(original)]
            elif name in REAL:
                make = [*_DOWNLOAD, REAL[name], "--local-dir"]
            else:
                make = [sys.executable, "-m", "benchmarks.generate", name]
            subprocess.run([*make, partial], cwd=ROOT, check=True, capture_output=True)
            partial.rename(path)
        return path

    def imatrix(self, name: str) -> Path:
        if not (path := self.folder / f"{name}.imatrix.gguf").exists():
            model = self(f"{name}.gguf.native") / "model.gguf"
            run = [LLAMA_CPP / "llama-imatrix", "-m", model, "-f", ROOT / "LICENSE", "-c", "128", "--chunks", "1"]
            subprocess.run([*run, "-o", path], check=True, capture_output=True)
        return path

    def warm(self, name: str) -> Path:
        """Read once, so that the first command to be timed is not the one that fills the page cache."""
        files = [path for path in self(name).rglob("*") if path.is_file()]
        subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, check=True)
        return self(name)
