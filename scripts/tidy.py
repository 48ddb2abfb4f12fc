"""Remove what a killed run of the workflow left in the staging folder."""

from argparse import ArgumentParser

from ckptflow.workflow.jobs import discard_leftovers
from ckptflow.workflow.paths import ResultPaths
from ckptflow.workflow.scripting import stage_script

parser = ArgumentParser(description=__doc__)
parser.add_argument("results", nargs="*", metavar="MODEL/FORMAT/DTYPE")

with stage_script(parser) as arguments:
    for key in arguments.results:
        discard_leftovers(ResultPaths(key))
