"""Run a plan: stream the weights into a new folder, with config, tokenizer and manifest."""

from argparse import ArgumentParser
from pathlib import Path

from ckptflow.plan.index import Index
from ckptflow.plan.output import Plan
from ckptflow.records.documents import read_record
from ckptflow.system.machine import usable_threads
from ckptflow.workflow.jobs import save_result
from ckptflow.workflow.paths import BuildPaths
from ckptflow.workflow.scripting import stage_script

parser = ArgumentParser(description=__doc__)
parser.add_argument("index", type=Path, help="index.json, from load.py")
parser.add_argument("plan", type=Path, help="plan.json, from remap.py")
parser.add_argument("--threads", type=int, help="default: every core")
place = parser.add_mutually_exclusive_group(required=True)
place.add_argument("-o", "--output", type=Path, help="a folder that does not exist yet")
place.add_argument("--record", type=Path, help="stage a build of the workflow instead, and write this record of it")

with stage_script(parser) as arguments:
    index, plan = read_record(arguments.index, Index), read_record(arguments.plan, Plan)
    threads = usable_threads(arguments.threads)
    if arguments.record:
        save_result(index, plan, BuildPaths.of_record(arguments.record), threads)
    else:
        from ckptflow.stages.save import save

        save(index, plan, arguments.output, threads)
