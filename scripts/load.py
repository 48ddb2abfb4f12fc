"""Read a source's headers, check that they make one whole model, and write index.json."""

from argparse import ArgumentParser
from pathlib import Path

from ckptflow.records.checkpoint import Source
from ckptflow.records.documents import read_record, write_record
from ckptflow.stages.load import load
from ckptflow.stages.options import parse_assignments, parse_overrides
from ckptflow.workflow.resources import size_of
from ckptflow.workflow.scripting import stage_script

parser = ArgumentParser(description=__doc__)
parser.add_argument("source", type=Path, help="source.json, from download.py")
parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="an override")
parser.add_argument("--size", type=Path, help="where to write the model's size, for a scheduler")
parser.add_argument("-o", "--output", type=Path, required=True, help="index.json")

with stage_script(parser) as arguments:
    index = load(read_record(arguments.source, Source), parse_overrides(parse_assignments(arguments.set)))
    write_record(arguments.output, index)
    if arguments.size:
        write_record(arguments.size, size_of(index))
