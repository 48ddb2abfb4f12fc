"""Stage 3: plan each output tensor as pieces of the source, or refuse. Reads no weight."""

from msgspec.structs import replace

from ckptflow.errors import InputError, RefusalError, own_errors
from ckptflow.formats import FORMATS
from ckptflow.formats.carried import carry
from ckptflow.formats.gguf.modelfile import start_modelfile
from ckptflow.plan.index import Index, Model
from ckptflow.plan.output import Plan
from ckptflow.records.settings import Target
from ckptflow.tokenizer import Export


def obstacles(format: str, model: Model) -> list[str]:
    """Why `format` cannot express the model; empty if it can."""
    if model.spec:
        return FORMATS[format].obstacles(model.spec)
    assert model.undeclared
    return [] if FORMATS[format].holds_undeclared else [model.undeclared.reason]


def plan_weights(index: Index, target: Target) -> Plan:
    model = index.model
    if reasons := obstacles(target.format, model):
        if model.undeclared and model.undeclared.is_mismatch:
            raise InputError(f"{model.undeclared.reason}, or convert to hf, which keeps the tensors as they are")
        able = ", ".join(sorted(name for name in FORMATS if not obstacles(name, model))) or "none"
        raise RefusalError(
            f"{index.source.checkpoint.place}: {target.format} cannot hold this model: {'; '.join(reasons)}. "
            f"Formats that can: {able}"
        )
    return FORMATS[target.format].write(index, target)


@own_errors()
def remap(index: Index, target: Target) -> Plan:
    chosen, model = FORMATS[target.format], index.model
    modelfile = start_modelfile(index.tokenizer) if target.format == "gguf" else lambda _: Export()
    plan, tokenizer = plan_weights(index, target), chosen.export(index)
    first, *others = plan.weights  # only the first part of a split GGUF holds keys
    weights = [replace(first, metadata=first.metadata | tokenizer.metadata), *others]
    left = [] if chosen.holds_undeclared else model.left
    carried, left_files = carry(index, target)
    ollama = modelfile(weights[0])
    notes = [*index.source.checkpoint.notes, *model.notes, *left, *plan.notes, *tokenizer.notes, *ollama.notes]
    files = carried | tokenizer.files | plan.files | ollama.files
    return replace(plan, weights=weights, files=files, notes=notes + left_files)
