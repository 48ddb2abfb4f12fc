"""Stage 3: plan each output tensor as pieces of the source, or refuse. Reads no weight."""

from msgspec.structs import replace

from ckptflow.errors import RefusalError, own_errors
from ckptflow.families import AnyHyper, Opaque
from ckptflow.formats import FORMATS
from ckptflow.plan.index import Index
from ckptflow.plan.output import Plan
from ckptflow.records.settings import Target


def obstacles(format: str, hyper: AnyHyper) -> list[str]:
    """Why `format` cannot express the model; empty if it can."""
    if hyper.family in FORMATS[format].families:
        return list(FORMATS[format].obstacles(hyper))
    if isinstance(hyper, Opaque):
        return [hyper.reason]
    return [f"the model is of the {hyper.family} family, and the format holds {' and '.join(FORMATS[format].families)}"]


def plan_weights(index: Index, target: Target) -> Plan:
    hyper, checkpoint = index.model.hyper, index.source.checkpoint
    if reasons := obstacles(target.format, hyper):
        where = checkpoint.place
        able = ", ".join(sorted(name for name in FORMATS if not obstacles(name, hyper))) or "none"
        raise RefusalError(
            f"{where}: {target.format} cannot hold this model: {'; '.join(reasons)}. Formats that can: {able}"
        )
    return FORMATS[target.format].write(index, target)


@own_errors()
def remap(index: Index, target: Target) -> Plan:
    plan, tokenizer = plan_weights(index, target), FORMATS[target.format].export(index)
    weights = [replace(file, metadata=file.metadata | tokenizer.metadata) for file in plan.weights]
    notes = [*index.source.checkpoint.notes, *index.model.notes, *plan.notes, *tokenizer.notes]
    return replace(plan, weights=weights, files=tokenizer.files | plan.files, notes=notes)
