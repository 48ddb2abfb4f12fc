"""The workflow keeps within the machine that it is given."""

import re
from types import SimpleNamespace

import pytest
from support.project import Project

from ckptflow.records.documents import write_record
from ckptflow.workflow import resources
from ckptflow.workflow.paths import SourcePaths

SMALL_MACHINE_WITHOUT_FLOCK = """
import errno, fcntl, sys
def flock(*arguments):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = flock
if sys.orig_argv[1] == "-m":
    import psutil
    memory = psutil.virtual_memory()
    psutil.virtual_memory = lambda: memory._replace(available=1000 << 20)
"""


def test_a_container_with_little_memory_no_flock_and_a_read_only_home(tmp_path):
    (tmp_path / "home").touch()  # nothing can be made under a file, not even by root
    project = Project(tmp_path / "project", env={"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": ""})
    project.with_llama()
    project.with_site_code(SMALL_MACHINE_WITHOUT_FLOCK).configure(m={"source": "llama", "to": ["hf", "meta"]})
    assert project.run("--cores", "8", brief=True).count("results/m/") == 2

    log = next(project.folder.glob(".snakemake/log/*")).read_text()
    events = re.findall(
        r"^(?:local)?(rule) (?:save|verify):|^(Finished) jobid: \d+ \(Rule: (?:save|verify)\)", log, re.M
    )
    assert ["".join(event) for event in events] == ["rule", "Finished"] * 4, "two large jobs ran at once"


@pytest.mark.parametrize(
    ("dtype", "results", "is_local", "threads"),
    [
        ("q4_k_m", 1, True, 64),
        ("q4_k_m", 4, True, 16),
        ("q4_k_m", 500, True, 4),
        ("bfloat16", 1, True, 8),
        ("q4_k_m", 1, False, 8),
    ],
)
def test_quantising_asks_for_its_share_of_the_cores(tmp_path, monkeypatch, dtype, results, is_local, threads):
    monkeypatch.chdir(tmp_path)
    write_record(SourcePaths("m", "0").size, resources.Size(values=7 * 10**9))
    workflow = SimpleNamespace(is_main_process=True, local_exec=is_local, cores=64)
    assert resources.threads(workflow, range(results))(SimpleNamespace(model="m", source="0", dtype=dtype)) == threads
