"""Find a source's files, fetch those that a conversion reads, and write source.json."""

from argparse import ArgumentParser
from pathlib import Path

from ckptflow.records.documents import write_record
from ckptflow.sources import inventory, parse_address
from ckptflow.stages.download import download
from ckptflow.workflow.jobs import record_snapshot
from ckptflow.workflow.paths import SourcePaths
from ckptflow.workflow.scripting import stage_script
from ckptflow.workflow.state import Snapshot

parser = ArgumentParser(description=__doc__)
parser.add_argument("source", help="a file or folder, hf://ORG/REPO[@REVISION][/PATH] or an https URL")
parser.add_argument("--sha256", help="what a URL's content must hash to")
parser.add_argument("--tokenizer", help="a tokenizer to use instead of the source's own")
parser.add_argument("--base", help="an adapter's base, or where a sharded checkpoint's config and tokenizer are")
parser.add_argument("--snapshot", type=Path, help="where the workflow lists the files, which save.py will digest")
parser.add_argument("--digests", type=Path, help="a folder in which to remember the digests of local files")
parser.add_argument("-o", "--output", type=Path, required=True, help="source.json")

with stage_script(parser) as arguments:
    address = parse_address(arguments.source, sha256=arguments.sha256)
    tokenizer, base = (parse_address(text) if text else None for text in (arguments.tokenizer, arguments.base))
    if arguments.snapshot:
        listed = inventory(address, tokenizer, base=base)
        record_snapshot(Snapshot.take(listed.facts, listed.files), SourcePaths(*arguments.snapshot.parts[-3:-1]))
    source = download(address, tokenizer, base=base, memo=arguments.digests, identify=not arguments.snapshot)
    write_record(arguments.output, source)
