"""Plan each output tensor as pieces of the source, or refuse, and write plan.json."""

import json
from argparse import ArgumentParser
from pathlib import Path

from ckptflow.plan.index import Index
from ckptflow.records.documents import read_record, write_record
from ckptflow.stages.options import parse_target
from ckptflow.stages.remap import remap
from ckptflow.workflow.scripting import stage_script

parser = ArgumentParser(description=__doc__)
parser.add_argument("index", type=Path, help="index.json, from load.py")
parser.add_argument("--to", required=True, metavar="FORMAT")
parser.add_argument("--dtype", default="native")
parser.add_argument("--max-shard-size", metavar="SIZE")
parser.add_argument("--imatrix", metavar="FILE", help="an importance matrix from llama-imatrix")
parser.add_argument("--name", help="the model's name, where the format stores one")
parser.add_argument("--card-json", type=json.loads, metavar="JSON", help="the model card's metadata")
parser.add_argument("-o", "--output", type=Path, required=True, help="plan.json")

with stage_script(parser) as arguments:
    settings = {"imatrix": arguments.imatrix, "name": arguments.name, "card": arguments.card_json}
    target = parse_target(arguments.to, arguments.dtype, arguments.max_shard_size, **settings)
    write_record(arguments.output, remap(read_record(arguments.index, Index), target))
