"""Push verified results of the workflow to a Hub repo, as one commit."""

import json
from argparse import ArgumentParser
from pathlib import Path

from ckptflow.records.documents import write_record
from ckptflow.stages.upload import Item, upload
from ckptflow.workflow.paths import ResultPaths
from ckptflow.workflow.scripting import stage_script

parser = ArgumentParser(description=__doc__)
parser.add_argument("repo", metavar="NAMESPACE/NAME")
parser.add_argument("results", nargs="+", metavar="MODEL/FORMAT/DTYPE", help="several only for GGUF")
parser.add_argument("--public", action="store_true", help="if the repo is new, make it public")
parser.add_argument("--cards-json", type=json.loads, default={}, metavar="JSON", help="each model's card metadata")
parser.add_argument("-o", "--output", type=Path, required=True, help="the receipt, with the commit's id")

with stage_script(parser) as arguments:
    items = [
        Item(str(result.folder), str(result.verification), result.model, arguments.cards_json.get(result.model, {}))
        for result in map(ResultPaths, arguments.results)
    ]
    write_record(arguments.output, upload(arguments.repo, items, private=not arguments.public))
