"""The commands and their options."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from ckptflow import api
from ckptflow.cli import choices, display, progress
from ckptflow.errors import InputError, VerificationError, exit_on_error
from ckptflow.system.caches import use_writable_cache
from ckptflow.system.process import act_as_command
from ckptflow.version import __version__

_tokenizer = click.option("--tokenizer", metavar="SOURCE", help="Use this tokenizer instead of the source's own.")
_base = click.option(
    "--base",
    metavar="SOURCE",
    help="An adapter's base (default: the one that it names), or the config and tokenizer of a sharded checkpoint.",
)
_overrides = click.option(
    "--set",
    "assignments",
    metavar="KEY=VALUE",
    multiple=True,
    help="State what the source's files do not: heads, context, qkv_parts, rope_factor or pre_tokenizer.",
)
_text = click.option("--text", metavar="FILE", help="Measure the quality lost on this text, not on the built-in one.")
_threads = click.option("--threads", type=click.IntRange(min=1), help="Default: every core.")
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


class _Commands(click.Group):
    def main(self, *arguments: Any, **settings: Any) -> Any:
        act_as_command()
        return super().main(*arguments, **settings)

    def invoke(self, ctx: click.Context) -> Any:
        with exit_on_error(click.ClickException, click.exceptions.Exit):
            return super().invoke(ctx)


def _parsed(assignments: tuple[str, ...]) -> dict[str, str]:
    from ckptflow.stages.options import parse_assignments

    return parse_assignments(assignments)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="ckptflow")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Convert language-model checkpoints between formats, and prove each result right.

    \b
    Examples:
      ckptflow inspect ./my-model
      ckptflow convert hf://distilbert/distilgpt2 --to gguf --dtype q8_0 -o out
      ckptflow verify hf://distilbert/distilgpt2 out
      ckptflow init && ckptflow run ckptflow.yaml

    Exit status: 0 done; 1 the result differs from its source; 2 bad input, a refusal or a lack of resources; 3 a bug.
    """
    # A workflow's jobs may run on other machines, which share its folder but not its temporary one.
    use_writable_cache(Path(".ckptflow/cache") if ctx.invoked_subcommand == "run" else None)


@main.command()
@click.argument("source")
@click.option("--to", required=True, metavar="FORMAT", cls=choices.LazyHelp, describe=choices.formats)
@click.option("--dtype", "dtypes", multiple=True, metavar="DTYPE", cls=choices.LazyHelp, describe=choices.dtypes)
@click.option("--verify", default="full", metavar="LEVEL", help="full (default), tensors or none.")
@_text
@click.option("-o", "--output", required=True, metavar="DIR", help="A new or empty folder, or an earlier result.")
@_base
@_tokenizer
@_overrides
@click.option("--max-shard-size", metavar="SIZE", cls=choices.LazyHelp, describe=choices.shard_sizes)
@click.option(
    "--imatrix", metavar="FILE", help="An importance matrix from llama-imatrix, to guide a gguf quantisation."
)
@click.option("--name", metavar="NAME", help="The model's name, to be stored in a gguf.")
@click.option(
    "--card",
    multiple=True,
    metavar="KEY=VALUE",
    help="Model-card metadata to be stored in a gguf, such as license=mit, base_model=ORG/REPO or tags=a,b.",
)
@_threads
def convert(dtypes: tuple[str, ...], assignments: tuple[str, ...], card: tuple[str, ...], **options: Any) -> None:
    """Convert one model.

    SOURCE is a file or folder, hf://ORG/REPO[@REVISION][/PATH] or an https URL.

    \b
    Examples:
      ckptflow convert hf://openai-community/gpt2 --to llmc --dtype bfloat16 -o gpt2-llmc
      ckptflow convert ./my-model --to gguf --dtype bfloat16,q8_0 -o release
      ckptflow convert out/lit-llama.pth --to hf --set heads=16 -o my-model
    """
    from ckptflow.stages.options import parse_card_assignments

    options |= {"dtype": ",".join(dtypes or ["native"]), "overrides": _parsed(assignments)}
    options["card"] = parse_card_assignments(card)
    with progress.writing() as writing, progress.verifying() as verifying:
        api.convert(**options, progress=writing, verify_progress=verifying, on_result=display.conversion)


@main.command()
@click.argument("source")
@_base
@_tokenizer
@_overrides
@_json
def inspect(assignments: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Show what a checkpoint is, and which formats can hold it.

    \b
    Example:
      ckptflow inspect checkpoints/model_00020000.bin
    """
    found = api.inspect(**options, overrides=_parsed(assignments))
    (display.as_json if as_json else display.inspection)(found)


@main.command()
@click.argument("source")
@click.argument("converted")
@_base
@_tokenizer
@_overrides
@_text
@_threads
@_json
def verify(assignments: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Check a converted folder or file, any tool's, against its source.

    \b
    Example:
      ckptflow verify hf://HuggingFaceTB/SmolLM2-135M-Instruct smollm2-f16.gguf
    """
    with progress.verifying() as verifying:
        record = api.verify(**options, overrides=_parsed(assignments), progress=verifying)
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
    os.execve(sys.executable, snakemake_command(config, arguments), os.environ | {"CKPTFLOW_BRIEF": "1"})


@main.command()
@click.argument("folder", default=".", type=click.Path(exists=True, file_okay=False, path_type=Path))
def update(folder: Path) -> None:
    """Move the commits pinned in FOLDER's ckptflow.lock to where their revisions point now."""
    from ckptflow.sources import refresh_pins
    from ckptflow.workflow.home import LOCK_FILE

    if not (folder / LOCK_FILE).exists():
        raise InputError(f"{folder / LOCK_FILE}: no such file; the first run with a Hub source writes it")
    click.echo("\n".join(refresh_pins(folder / LOCK_FILE)) or "Every pin is current.")
