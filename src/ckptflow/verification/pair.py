"""A source and a result, opened side by side."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ckptflow.errors import InputError
from ckptflow.plan.index import Index
from ckptflow.plan.output import Plan
from ckptflow.records.checkpoint import Checkpoint
from ckptflow.tokenizer import TokenIds, describe
from ckptflow.tokenizer.description import GENERATION
from ckptflow.verification import hf_config
from ckptflow.verification.errors import MismatchError, UnreadableResultError
from ckptflow.verification.files import Files
from ckptflow.verification.planned import planned_weights, read_by_ckptflow
from ckptflow.verification.quantised import caveats
from ckptflow.verification.readings import open_checkpoint
from ckptflow.verification.readings.base import Opened, Opening
from ckptflow.verification.readings.hf import read_config
from ckptflow.verification.storage import StorageCheck, as_another_tool_names_them
from ckptflow.verification.tokenizer import compare_copies, compare_tokenizers
from ckptflow.verification.weight import Weights
from ckptflow.verification.workers import Meter

_ROPE_TABLES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


@dataclass(frozen=True)
class Request:
    index: Index
    plan: Plan
    result: Checkpoint
    foreign: bool  # another tool may have made the result, so it need not follow the plan to the letter
    threads: int = 1
    text: Path | None = None
    cache: Path | None = None
    progress: Callable[[int, int], object] = lambda done, total: None


def _config_of(checkpoint: Checkpoint) -> dict[str, Any]:
    return read_config(checkpoint) if "config.json" in checkpoint.configs else {}


class Pair(ExitStack):
    def __init__(self, request: Request) -> None:
        super().__init__()
        self.request, self.notes = request, list[str]()
        self._index, self._checkpoint = request.index, request.index.source.checkpoint
        self._lenient_files = Files(self.notes, partial(read_by_ckptflow, self))

    @cached_property
    def source(self) -> Opened:
        model = self._index.model
        opening = Opening(self._lenient_files, model.facts, True, json.loads(model.hf_config).get("model_type"))
        try:
            return open_checkpoint(self._checkpoint, opening)
        except MismatchError as error:
            raise InputError(f"{self._checkpoint.place}: the source cannot be verified: {error}") from error

    @cached_property
    def result(self) -> Opened:
        files = self._lenient_files if self.request.foreign else Files(self.notes)
        try:
            return open_checkpoint(
                self.request.result, Opening(files, replace(self._index.model.facts, qkv_parts=None), False)
            )
        except InputError as error:
            raise UnreadableResultError(str(error)) from error

    @cached_property
    def planned(self) -> Weights:
        """Under the result's names."""
        planned = planned_weights(self, self._index, self.request.plan)
        if not self.request.foreign:
            return planned
        # Another tool's RoPE divisors may differ in the last bit. The frequencies are compared instead.
        stored = self.result.weights
        planned = {name: weight for name, weight in planned.items() if name not in _ROPE_TABLES}
        return as_another_tool_names_them(planned, stored) | {n: stored[n] for n in _ROPE_TABLES if n in stored}

    @property
    def keeps_quantised_weights(self) -> bool:
        target = self.request.plan.target
        return bool(self._index.model.packed) and (target.format, target.dtype) == ("hf", "native")

    @property
    def keeps_names(self) -> bool:
        """Whether the result holds the source's tensors under their own names, with no table in between."""
        model = self._index.model
        return self.request.plan.target.format == "hf" and not (model.architecture and model.is_whole)

    @property
    def must_keep_every_tensor(self) -> bool:
        return not self.request.foreign and self._checkpoint.format == self.request.plan.target.format == "hf"

    def copied(self) -> tuple[Weights, Weights]:
        """The planned and stored tensors of a result that keeps the source's names.

        No forward pass will show a fault in our reader, so the planned values are those of the second reader.
        """
        if self.keeps_quantised_weights:
            source = self._lenient_files.state_dict(self._checkpoint.weights.values())
            stored = Files(self.notes).state_dict(self.request.result.weights.values())
        else:
            source, stored = self.source.weights, self.result.weights
        planned = planned_weights(self, self._index, self.request.plan)
        for name, weight in planned.items():
            if (read := source.get(name)) and read.shape == weight.shape and not read.is_computed:
                planned[name] = read._replace(dtype=weight.dtype)
        return as_another_tool_names_them(planned, stored) if self.request.foreign else planned, stored

    def storage_check(self, planned: Weights, stored: Weights, meter: Meter, vocab: int = 0) -> StorageCheck:
        request = self.request
        as_planned = {tensor.name for tensor in request.plan.tensors if tensor.importance is not None}
        weighted = self.result.weighted if request.foreign else as_planned
        self.notes += caveats({weight.dtype for weight in stored.values()})
        return StorageCheck(planned, stored, meter, foreign=request.foreign, weighted=weighted, vocab=vocab)

    def config_differences(self, *, is_runnable: bool) -> Iterator[str]:
        request = self.request
        if not (found := _config_of(request.result)):
            return
        source = self.source.read(self.source.weights).config if self._checkpoint.format == "hf" else {}
        if self._index.model.architecture is None or not is_runnable:
            yield from hf_config.key_differences(source, found)
        else:
            yield from hf_config.class_differences(source, found, has_own_code=bool(self._index.model.facts.qkv_parts))
        if "modules.json" in self._checkpoint.extras.keys() - request.result.extras.keys():
            yield "modules.json is missing, so sentence-transformers would pool and normalise differently"
        asked = None if request.foreign else request.plan.target.dtype
        if not hf_config.is_quantised(found):
            yield from hf_config.dtype_differences(source, self.source.weights, found, self.result.weights, asked)

    def tokenizer_differences(self, rows: int) -> list[str]:
        source, result = self._index.tokenizer, self.request.result
        if source.verbatim:
            has_tokenizer = not self.request.foreign or result.tokenizer.keys() - {GENERATION}
            return list(compare_copies(source, result.tokenizer)) if has_tokenizer else []
        config = _config_of(result)
        stops = config.get("eos_token_id")
        stops = tuple(stops) if isinstance(stops, list) else () if stops is None else (stops,)
        ids = TokenIds(config.get("bos_token_id"), stops, config.get("pad_token_id"))
        gguf = min(result.weights.values()) if result.format == "gguf" else None
        processor = result.files.get("processor_config.json")
        found = describe(result.tokenizer, ids, None, gguf, scaled_rope=source.scaled_rope, processor=processor)
        failures, notes = compare_tokenizers(source, found, rows, format=result.format)
        self.notes += notes
        if source.kind and not found.kind and not self.request.foreign:
            failures.append("the tokenizer is missing")
        return failures
