"""Put a verified build of the workflow in its place under results/."""

from argparse import ArgumentParser
from pathlib import Path

from ckptflow.workflow.jobs import publish_result
from ckptflow.workflow.paths import BuildPaths
from ckptflow.workflow.scripting import stage_script

parser = ArgumentParser(description=__doc__)
parser.add_argument("record", type=Path, help="the record from verify.py")
parser.add_argument("--run", help="the training run that the model is a checkpoint of")

with stage_script(parser) as arguments:
    publish_result(BuildPaths.of_record(arguments.record), arguments.run)
