"""Find a source's files, fetch those that a conversion reads, and write source.json."""

from argparse import ArgumentParser
from pathlib import Path

from ckptflow.records.documents import write_record
from ckptflow.sources import parse_address
from ckptflow.stages.download import download
from ckptflow.workflow.scripting import stage_script

parser = ArgumentParser(description=__doc__)
parser.add_argument("source", help="a file or folder, hf://ORG/REPO[@REVISION][/PATH] or an https URL")
parser.add_argument("--sha256", help="what a URL's content must hash to")
parser.add_argument("--tokenizer", help="a tokenizer to use instead of the source's own")
parser.add_argument("--digests", type=Path, help="a folder in which to remember the digests of local files")
parser.add_argument("-o", "--output", type=Path, required=True, help="source.json")

with stage_script(parser) as arguments:
    address = parse_address(arguments.source, sha256=arguments.sha256)
    tokenizer = parse_address(arguments.tokenizer) if arguments.tokenizer else None
    write_record(arguments.output, download(address, tokenizer, memo=arguments.digests))
