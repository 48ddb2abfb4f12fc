"""Stage 2: read every header, and check that the files make one whole model."""

from msgspec.structs import replace

from ckptflow.errors import InputError, own_errors
from ckptflow.families import Llama, Opaque
from ckptflow.families.base import EMBEDDING, HEAD
from ckptflow.formats import FORMATS
from ckptflow.plan.index import Index, Model
from ckptflow.plan.view import whole
from ckptflow.records.checkpoint import Source
from ckptflow.records.settings import Overrides
from ckptflow.tokenizer import describe, describe_verbatim


def _with_overrides(where: str, model: Model, overrides: Overrides) -> Model:
    """The formats have taken what they lack. An override that is left over must agree with the files."""
    hyper = model.hyper
    if isinstance(hyper, Llama) and hyper.is_windowed and 0 < (overrides.context or 0) <= (hyper.window or 0):
        hyper = replace(hyper, context=overrides.context)  # exact, and the way into formats without a window
    stated = {
        "heads": getattr(hyper, "heads", None),
        "context": getattr(hyper, "context", None),
        "qkv_parts": model.qkv_parts,
        "rope_factor": getattr(hyper, "rope_scaling", {}).get("factor"),
    }
    for key, found in stated.items():
        if getattr(overrides, key) not in (None, found):
            fact = f"its files say {found}" if found else "it does not apply to this model"
            raise InputError(f"{where}: the override {key} is {getattr(overrides, key)}, but {fact}; remove it")
    return replace(model, hyper=hyper)


def _tied(model: Model) -> Model:
    tensors = {name: view for name, view in model.tensors.items() if name != f"{HEAD}.weight"}
    return replace(model, hyper=replace(model.hyper, tied=True), tensors=tensors)


def _without_repeats(model: Model) -> Model:
    """The only step before `save` that reads weights: it compares those that should be, or may be, copies."""
    from ckptflow.engine.assembly import are_equal

    for copy, original in model.copies.items():
        if not are_equal(model.stored, *(whole(name, model.stored[name].shape) for name in (copy, original))):
            raise InputError(f"{model.stored[copy].path}: {copy} differs from {original}; use shards of one save")
    ends = (model.tensors[f"{name}.weight"] for name in (HEAD, EMBEDDING))
    return _tied(model) if model.may_be_tied and are_equal(model.stored, *ends) else model


@own_errors()
def load(source: Source, overrides: Overrides, *, headers_only: bool = False) -> Index:
    checkpoint = source.checkpoint
    where = str(checkpoint.place)
    model = _with_overrides(where, FORMATS[checkpoint.format].read(checkpoint, overrides), overrides)
    if headers_only:
        model = _tied(model) if model.said_to_be_tied else model
    elif model.may_be_tied or model.copies:
        model = _without_repeats(model)
    if isinstance(model.hyper, Opaque):
        return Index(source, overrides, model, describe_verbatim(checkpoint.tokenizer))
    tokenizer = describe(
        checkpoint.tokenizer,
        model.ids,
        model.hyper.vocab,
        where if checkpoint.format == "gguf" else None,
        scaled_rope=isinstance(model.hyper, Llama) and model.hyper.rope_type == "llama3",
    )
    return Index(source, overrides, model, tokenizer)
