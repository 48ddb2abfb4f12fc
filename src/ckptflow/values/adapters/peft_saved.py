"""What a PEFT adapter replaces outright: saved modules, a resized vocabulary and trained tokens."""

from ckptflow.errors import InputError
from ckptflow.values.adapters.base_model import BaseModel
from ckptflow.values.adapters.peft_file import PeftFile
from ckptflow.values.names import published_name
from ckptflow.values.tensors import Joined, Part

_HEAD = "lm_head.weight"


def _has_tied_ends(base: BaseModel, embedding: str) -> bool:
    """A config may leave this to its class. A tied head is then absent, or lies on the embedding's bytes."""
    fields, head = base.text_config | base.config, base.find(_HEAD)
    is_shared = not head or base.tensors[head] == base.tensors[embedding]
    return bool(fields.get("tie_word_embeddings", is_shared))


def follow_tie(adapter: PeftFile, base: BaseModel) -> None:
    """What was saved of one side of a tied pair holds for both, and what was trained on one side unties them."""
    if not base.embedding or not _has_tied_ends(base, base.embedding):
        return
    modules = [*(name.removesuffix(".weight") for name in adapter.saved), *adapter.loras, *adapter.tokens]
    default = base.embedding.removesuffix(".weight")
    embedding = next((module for module in modules if base.find(f"{module}.weight") == base.embedding), default)
    head = next((module for module in modules if module.endswith(("lm_head", "embed_out"))), "lm_head")
    ends = [embedding, head]
    saved = [end for end in ends if f"{end}.weight" in adapter.saved]
    copies = [end for end in saved if end.endswith(tuple(adapter.config.modules_to_save))]
    tokens_differ = head in adapter.tokens and (
        embedding not in adapter.tokens or adapter.token_ids(head) != adapter.token_ids(embedding)
    )
    is_retied = adapter.config.ensure_weight_tying and saved == ends
    if tokens_differ or any(end in adapter.loras for end in ends) or (copies and not is_retied):
        if base.config.get("is_encoder_decoder"):
            raise InputError(
                f"{adapter.path}: trains one use of the embedding that this encoder-decoder shares between several; "
                "such an adapter runs only unmerged"
            )
        base.set_config("tie_word_embeddings", False)
    elif head not in saved and not base.find(_HEAD):
        adapter.tokens.pop(head, None)
        return
    if not base.find(_HEAD):
        tower = "language_model." if base.embedding.startswith("language_model.") else ""
        base.add_tensor(tower + published_name(_HEAD, base.config), base.tensors[base.embedding])
    if shared := [adapter.saved[f"{end}.weight"] for end in saved if end not in copies]:
        adapter.saved = {f"{end}.weight": shared[0] for end in ends} | adapter.saved
    if embedding in adapter.tokens and head not in adapter.tokens:
        adapter.followers[head] = embedding


def replace_saved_tensors(adapter: PeftFile, base: BaseModel) -> None:
    rows = set()
    ends = {base.embedding, base.find(_HEAD), base.find("lm_head.bias")} - {None}
    for name, tensor in adapter.saved.items():
        shape = base.tensors[found := base.require(name)].shape
        if found in ends and tensor.shape != shape and tensor.shape[1:] == shape[1:]:
            rows.add(tensor.shape[0])
        elif tensor.shape != shape:
            raise base.misfit(f"{name} is {list(shape)} there, not {list(tensor.shape)}")
        base.replace(found, tensor)
    if rows and len(rows | {base.tensors[str(name)].shape[0] for name in ends}) > 1:
        raise base.misfit(f"the adapter resizes only one of the embedding and the head, to {min(rows):,} tokens")
    if rows:
        base.set_config("vocab_size", rows.pop())


def replace_trained_tokens(adapter: PeftFile, base: BaseModel) -> None:
    for module, source in ({module: module for module in adapter.tokens} | adapter.followers).items():
        rows, ids, name = adapter.tokens[source], adapter.token_ids(source), base.require(f"{module}.weight")
        tensor = base.tensors[name]
        if rows.shape != (len(ids), tensor.shape[-1]) or not all(0 <= n < tensor.shape[0] for n in ids):
            raise base.misfit(f"{name} is {list(tensor.shape)}, with no place for trainable_token_indices")
        parts = (Part(rows.rows(n, 1), top) for n, top in enumerate(ids))
        base.tensors[name] = Joined(tensor.shape, (Part(tensor), *parts))
