"""Stage 2: read every header, and check that the files make one whole model."""

from msgspec.structs import replace

from ckptflow.errors import InputError, own_errors
from ckptflow.formats import FORMATS
from ckptflow.plan.index import Index, Model
from ckptflow.plan.view import whole
from ckptflow.records.checkpoint import Source
from ckptflow.records.settings import Overrides
from ckptflow.spec.names import EMBEDDING, HEAD
from ckptflow.tokenizer import describe, describe_verbatim

# Ranks each keep a copy of every norm, and those of a published model can drift apart by a step or two of bfloat16.
_COPIES_ABSOLUTE, _COPIES_RELATIVE = 2e-3, 2**-6


def _with_overrides(where: str, model: Model, overrides: Overrides) -> Model:
    """The formats have taken what they lack. An override that is left over must agree with the files."""
    spec = model.spec
    if spec and spec.is_windowed and 0 < (overrides.context or 0) <= (spec.attention.window or 0):
        model = replace(model, spec=replace(spec, context=overrides.context))  # exact, and opens formats with no window
    for key in ("heads", "context", "qkv_parts", "rope_factor"):
        if getattr(overrides, key) not in (None, found := getattr(model.facts, key)):
            fact = f"its files say {found}" if found else "it does not apply to this model"
            raise InputError(f"{where}: the override {key} is {getattr(overrides, key)}, but {fact}; remove it")
    return model


def _tied(model: Model) -> Model:
    assert model.spec
    tensors = {name: view for name, view in model.tensors.items() if name != f"{HEAD}.weight"}
    return replace(model, spec=replace(model.spec, tied=True), tensors=tensors)


def _notes_on_copies(model: Model) -> list[str]:
    from ckptflow.engine.comparing import largest_difference

    largest = (0.0, "")
    for copy, original in model.copies.items():
        shape = model.stored[copy].shape
        difference, magnitude = largest_difference(model.stored, whole(original, shape), whole(copy, shape))
        allowed = max(_COPIES_ABSOLUTE, _COPIES_RELATIVE * magnitude) if len(shape) == 1 else 0
        if not difference <= allowed:
            raise InputError(
                f"{model.stored[copy].path}: {copy} differs from {original} by {difference:.2g}; use shards of one save"
            )
        largest = max(largest, (difference, copy))
    difference, copy = largest
    note = f"the shards' copies of the norms differ by up to {difference:.2g}, in {copy}; the first shard's are taken"
    return [note] if difference else []


def _without_repeats(model: Model) -> Model:
    """The only step before `save` that reads weights: it compares those that should be, or may be, copies."""
    from ckptflow.engine.comparing import are_equal

    model = replace(model, notes=model.notes + _notes_on_copies(model))
    head_and_embedding = (model.tensors[f"{name}.weight"] for name in (HEAD, EMBEDDING))
    return _tied(model) if model.may_be_tied and are_equal(model.stored, *head_and_embedding) else model


@own_errors()
def load(source: Source, overrides: Overrides, *, headers_only: bool = False) -> Index:
    checkpoint = source.checkpoint
    where = str(checkpoint.place)
    model = _with_overrides(where, FORMATS[checkpoint.format].read(checkpoint, overrides), overrides)
    if headers_only:
        model = _tied(model) if model.said_to_be_tied else model
    elif model.may_be_tied or model.copies:
        model = _without_repeats(model)
    if not model.spec:
        return Index(source, overrides, model, describe_verbatim(checkpoint.tokenizer))
    tokenizer = describe(
        checkpoint.tokenizer,
        model.ids,
        model.vocab,
        where if checkpoint.format == "gguf" else None,
        processor=checkpoint.files.get("processor_config.json"),
        scaled_rope=model.spec.rope.is_scaled_in_bands,
    )
    return Index(source, overrides, model, tokenizer)
