"""The commands and their options."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from ckptflow import api
from ckptflow.cli import choices, display
from ckptflow.errors import InputError, VerificationError, exit_on_error
from ckptflow.system.process import act_as_command
from ckptflow.version import __version__

_tokenizer = click.option("--tokenizer", metavar="SOURCE", help="Use this tokenizer instead of the source's own.")
_overrides = click.option(
    "--set",
    "assignments",
    metavar="KEY=VALUE",
    multiple=True,
    help="State what the source's files do not: heads, context, qkv_parts, rope_factor or pre_tokenizer.",
)
_threads = click.option("--threads", type=click.IntRange(min=1), help="Default: every core.")
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        act_as_command()
        with exit_on_error():
            return super().invoke(ctx)


def _parsed(assignments: tuple[str, ...]) -> dict[str, str]:
    from ckptflow.stages.options import parse_assignments

    return parse_assignments(assignments)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="ckptflow")
def main() -> None:
    """Convert language-model checkpoints between formats, and prove each result right.

    \b
    Examples:
      ckptflow inspect ./my-model
      ckptflow convert hf://distilbert/distilgpt2 --to gguf --dtype q8_0 -o out
      ckptflow verify hf://distilbert/distilgpt2 out
      ckptflow init && ckptflow run ckptflow.yaml

    Exit status: 0 done, 1 verification failed, 2 bad input or refusal.
    """


@main.command()
@click.argument("source")
@click.option("--to", required=True, metavar="FORMAT", cls=choices.LazyHelp, describe=choices.formats)
@click.option("--dtype", default="native", metavar="DTYPE", cls=choices.LazyHelp, describe=choices.dtypes)
@click.option("--verify", default="full", metavar="LEVEL", help="full (default), tensors or none.")
@click.option("-o", "--output", required=True, metavar="DIR", help="A new or empty folder, or an earlier result.")
@_tokenizer
@_overrides
@click.option("--max-shard-size", metavar="SIZE", cls=choices.LazyHelp, describe=choices.shard_sizes)
@_threads
def convert(assignments: tuple[str, ...], **options: Any) -> None:
    """Convert one model.

    SOURCE is a file or folder, hf://ORG/REPO[@REVISION][/PATH] or an https URL.

    \b
    Examples:
      ckptflow convert hf://openai-community/gpt2 --to llmc --dtype bfloat16 -o gpt2-llmc
      ckptflow convert out/lit-llama.pth --to hf --set heads=16 -o my-model
    """
    with display.progress(verifies=options["verify"].lower() != "none") as progress:
        result = api.convert(**options, overrides=_parsed(assignments), progress=progress)
    display.conversion(result)


@main.command()
@click.argument("source")
@_tokenizer
@_overrides
@_json
def inspect(source: str, tokenizer: str | None, assignments: tuple[str, ...], as_json: bool) -> None:
    """Show what a checkpoint is, and which formats can hold it.

    \b
    Example:
      ckptflow inspect checkpoints/model_00020000.bin
    """
    found = api.inspect(source, tokenizer=tokenizer, overrides=_parsed(assignments))
    (display.as_json if as_json else display.inspection)(found)


@main.command()
@click.argument("source")
@click.argument("converted")
@_tokenizer
@_overrides
@_threads
@_json
def verify(assignments: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Check a converted folder or file, any tool's, against its source.

    \b
    Example:
      ckptflow verify hf://HuggingFaceTB/SmolLM2-135M-Instruct smollm2-f16.gguf
    """
    record = api.verify(**options, overrides=_parsed(assignments))
    (display.as_json if as_json else display.verification)(record)
    sys.exit(0 if record.passed else VerificationError.exit_status)


@main.command()
@click.argument("config", default="ckptflow.yaml", type=click.Path(dir_okay=False, path_type=Path))
def init(config: Path) -> None:
    """Write a commented starter config (default: ckptflow.yaml)."""
    from ckptflow.workflow.home import HOME

    if os.path.lexists(config):
        raise InputError(f"{config}: exists already; name another file")
    config.write_bytes((HOME / "config/starter.yaml").read_bytes())
    click.echo(f"Wrote {config}. List your models in it, then: ckptflow run {config}")


@main.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("config", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(config: Path, arguments: tuple[str, ...]) -> None:
    """Run the workflow on a config, in the current folder. ARGUMENTS go to Snakemake.

    \b
    Examples:
      ckptflow run ckptflow.yaml
      ckptflow run ckptflow.yaml --dry-run
      ckptflow run ckptflow.yaml upload_all --profile slurm
    """
    from ckptflow.records.documents import read_mapping
    from ckptflow.workflow.home import snakemake_command

    if config.suffix in (".yaml", ".yml"):
        read_mapping(config)  # Snakemake's own message for a syntax error names neither file nor line
    os.execv(sys.executable, snakemake_command(config, arguments))


@main.command()
@click.argument("folder", default=".", type=click.Path(exists=True, file_okay=False, path_type=Path))
def update(folder: Path) -> None:
    """Move the commits pinned in FOLDER's ckptflow.lock to where their revisions point now."""
    from ckptflow.sources import refresh_pins
    from ckptflow.workflow.home import LOCK_FILE

    if not (folder / LOCK_FILE).exists():
        raise InputError(f"{folder / LOCK_FILE}: no such file; the first run with a Hub source writes it")
    click.echo("\n".join(refresh_pins(folder / LOCK_FILE)) or "Every pin is current.")
