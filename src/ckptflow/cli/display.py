"""What the commands print on standard output."""

from typing import TYPE_CHECKING, Any

import click

from ckptflow.api import Conversion
from ckptflow.records.units import readable_size

if TYPE_CHECKING:
    from ckptflow.stages.inspect import Inspection
    from ckptflow.verification.record import Record


def as_json(record: object) -> None:
    from ckptflow.records.documents import to_json

    click.echo(to_json(record), nl=False)


def verification(record: "Record") -> None:
    for note in record.notes:
        click.echo(f"note: {note}")
    click.secho("FAILED" if record.failures else record.verdict, fg="red" if record.failures else "green")
    for failure in record.failures:
        click.echo(f"  {failure}")


def conversion(result: Conversion) -> None:
    target = result.manifest.target
    click.echo(f"{result.folder}: {target.format} in {target.dtype}, {readable_size(result.manifest.size)}")
    for note in (*result.notes, *result.manifest.notes):
        click.echo(f"note: {note}")
    verification(result.verification)
    click.echo(result.usage)


def _pairs(fields: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in fields.items() if value)


def inspection(found: "Inspection") -> None:
    rows = {
        "format": found.format,
        "family": found.family,
        "model": _pairs(found.hyperparameters),
        "parameters": ", ".join(f"{count:,} {dtype}" for dtype, count in found.parameters.items()),
        "tokenizer": _pairs(found.tokenizer) if found.tokenizer else "none",
    }
    targets = {
        name: f"no: {fit.reason}" if fit.reason else readable_size(fit.bytes or 0)
        for name, fit in found.targets.items()
    }
    formatter = click.HelpFormatter(max_width=100)
    formatter.write_dl(list(rows.items()))
    with formatter.section("converts to"):
        formatter.write_dl(list(targets.items()))
    click.echo(formatter.getvalue(), nl=False)
