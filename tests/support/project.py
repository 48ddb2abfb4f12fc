"""A working directory in which tests drive real `snakemake` runs."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter

import yaml
from support.models import GOLDEN, ROOT


class Project:
    def __init__(self, folder, checkout=ROOT, env=None):
        self.folder, self.checkout, self.results = folder, checkout, folder / "results"
        self.env = os.environ | {"PYTHONPATH": str(checkout / "src")} | (env or {})
        folder.mkdir(parents=True, exist_ok=True)

    def with_llama(self, name="llama"):
        return shutil.copytree(GOLDEN / "llama/hf", self.folder / name)

    def with_site_code(self, code):
        """Runs `code` at the start of every Python process of the workflow."""
        (site := self.folder.parent / f"{self.folder.name}-site").mkdir(exist_ok=True)
        (site / "sitecustomize.py").write_text(code)
        self.env["PYTHONPATH"] = f"{self.checkout / 'src'}:{site}"
        return self

    def configure(self, verify="none", **models):
        (self.folder / "my.yaml").write_text(yaml.safe_dump({"models": models, "verify": verify}, sort_keys=False))
        return self

    def command(self, *arguments, brief=False):
        if brief:
            return [sys.executable, "-m", "ckptflow", "run", "my.yaml", *arguments]
        start = [sys.executable, "-m", "snakemake", "--configfile", "my.yaml", "-s", self.checkout / "Snakefile"]
        return [*start, *(arguments or ("--cores", "8", "convert_all"))]

    def start(self, *arguments, brief=False, **options):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = self.command(*arguments, brief=brief)
        return subprocess.Popen(command, cwd=self.folder, env=self.env, start_new_session=True, **output, **options)

    def run(self, *arguments, succeeds=True, **options):
        """With `brief`, through `ckptflow run`."""
        process = self.start(*arguments, **options)
        self.output = process.communicate(timeout=600)[0]
        assert (process.returncode == 0) == succeeds, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def jobs(self, *arguments):
        """How many jobs of each stage a successful run finishes."""
        finished = re.findall(r"Finished jobid: \d+ \(Rule: (\w+)\)", self.run(*arguments))
        return Counter(rule for rule in finished if rule not in ("summarise", "convert_all", "upload_all"))

    def stats(self, pattern="*", under="results"):
        """Changes whenever such a file is written or replaced."""
        folder = self.folder / under
        files = (path for path in folder.rglob(pattern) if path.is_file())
        return {str(path.relative_to(folder)): (path.stat().st_ino, path.stat().st_ctime_ns) for path in files}

    def weights_on_disk(self, name):
        return sorted(str(path.relative_to(self.folder)) for path in self.folder.rglob(name))

    def report(self):
        return (self.results / "report.html").read_text()


def copy_of_checkout(folder):
    for name in ("src", "rules", "scripts", "config", "envs", "profiles"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "Snakefile", folder)
    return folder


def flip_bit(path, offset):
    """Leaves size and mtime as they were."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
