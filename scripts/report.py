"""Write the HTML report on results of the workflow."""

from argparse import ArgumentParser
from pathlib import Path

from ckptflow.workflow.report import write_report
from ckptflow.workflow.scripting import stage_script

parser = ArgumentParser(description=__doc__)
parser.add_argument("results", nargs="*", metavar="MODEL/FORMAT/DTYPE")
parser.add_argument("-o", "--output", type=Path, required=True, help="report.html")

with stage_script(parser) as arguments:
    write_report(arguments.results, arguments.output)
