"""Prove a saved folder right. Exit status: 0 passed, 1 failed, 2 bad input."""

from argparse import ArgumentParser
from pathlib import Path

from ckptflow.plan.index import Index
from ckptflow.plan.output import Plan
from ckptflow.records.documents import read_record
from ckptflow.records.settings import LEVELS
from ckptflow.system.machine import usable_threads
from ckptflow.workflow.jobs import verify_result
from ckptflow.workflow.paths import BuildPaths
from ckptflow.workflow.scripting import stage_script

parser = ArgumentParser(description=__doc__)
parser.add_argument("index", type=Path, help="index.json, from load.py")
parser.add_argument("plan", type=Path, help="plan.json, from remap.py")
parser.add_argument("--level", choices=LEVELS, default="full")
parser.add_argument("--text", type=Path, help="measure drift on this text, not on the built-in passage")
parser.add_argument("--threads", type=int, help="default: every core")
place = parser.add_mutually_exclusive_group(required=True)
place.add_argument("--folder", type=Path, help="the folder from save.py")
place.add_argument("--record", type=Path, help="verify a build of the workflow instead, and write this record of it")

with stage_script(parser) as arguments:
    index, plan = read_record(arguments.index, Index), read_record(arguments.plan, Plan)
    threads = usable_threads(arguments.threads)
    if arguments.record:
        verify_result(index, plan, BuildPaths.of_record(arguments.record), arguments.level, threads, arguments.text)
    else:
        from ckptflow.stages.verify import verify

        print(verify(index, plan, arguments.folder, arguments.level, threads, text=arguments.text).verdict)
