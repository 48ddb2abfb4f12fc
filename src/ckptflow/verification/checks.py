"""Opens both sides, runs the checks that the level asks for, and words the verdict."""

import json
from contextlib import ExitStack
from pathlib import Path

import torch

from ckptflow.containers.state_dict import bare, without_wrappers
from ckptflow.engine.assembly import Assembler
from ckptflow.errors import InputError
from ckptflow.plan.index import Index
from ckptflow.plan.output import Plan
from ckptflow.records.checkpoint import Checkpoint
from ckptflow.records.documents import read_mapping
from ckptflow.records.settings import Level
from ckptflow.tokenizer import TokenIds, describe
from ckptflow.tokenizer.description import GENERATION
from ckptflow.values.reading import Reader
from ckptflow.verification.ends import end_differences
from ckptflow.verification.function import compare_functions
from ckptflow.verification.networks import network_class
from ckptflow.verification.networks.base import Given, MismatchError
from ckptflow.verification.opaque import config_differences
from ckptflow.verification.passes import Side
from ckptflow.verification.record import Record, failed
from ckptflow.verification.sample import seeded_sample
from ckptflow.verification.settings import folded_eps, setting_differences
from ckptflow.verification.storage import StorageCheck
from ckptflow.verification.tokenizer import compare_copies, compare_tokenizers
from ckptflow.verification.weights import Library, Weights, planned_weight

# How a config that does not fit its tensors shows itself, in transformers, torch and the reference passes.
_MISFITS = (MismatchError, LookupError, RuntimeError, ValueError, TypeError, ArithmeticError, AttributeError)


def _describe(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"{error.args[0]} is missing or unknown"
    text = " ".join(str(error).split())
    return text if isinstance(error, MismatchError) else f"the config does not fit the tensors: {text[:300]}"


class _Verification(ExitStack):
    def __init__(self, index: Index, plan: Plan, converted: Checkpoint, is_ours: bool) -> None:
        super().__init__()
        self.index, self.plan, self.converted, self.is_ours = index, plan, converted, is_ours
        self.library = Library(self.enter_context)
        self.is_opaque = index.model.architecture is None

    def planned(self) -> Weights:
        stored = self.index.model.stored
        assembler = Assembler(stored, self.enter_context(Reader(stored.values())))
        # Another tool's RoPE divisors may differ in the last bit; the frequencies are compared instead.
        tensors = [tensor for tensor in self.plan.tensors if self.is_ours or not tensor.view.constant]
        return {bare(tensor.name): planned_weight(assembler, tensor.view, tensor.dtype) for tensor in tensors}

    def open(self, checkpoint: Checkpoint) -> Weights:
        or_ours = not (self.is_ours and checkpoint is self.converted)  # what we write, the consumer must read
        network = network_class(checkpoint.format, self.index.model.summary["family"])
        return network.open(checkpoint, self.library, or_ours)

    def side(self, checkpoint: Checkpoint) -> Side:
        model, weights = self.index.model, self.open(checkpoint)
        is_source = checkpoint is not self.converted
        given = Given(
            heads=model.facts.heads or 0,
            context=model.facts.context or 0,
            rope_factor=model.facts.rope_factor,
            qkv_parts=model.facts.qkv_parts if is_source else None,
            model_type=json.loads(model.hf_config).get("model_type") if is_source else None,
        )
        network = network_class(checkpoint.format, model.summary["family"])(checkpoint, weights, given)
        if is_source and self.index.overrides.context:
            network.settings = network.settings._replace(context=self.index.overrides.context)
        return Side(network, network.with_both_ends(weights))

    def storage_only(self, level: Level) -> Record:
        if self.is_opaque:  # names are untouched, so the library can read the source's side as well
            source = self.library.state_dict(self.index.source.checkpoint.weights.values(), or_ours=True)
            source = without_wrappers(source)
            planned = {tensor.name: source[tensor.name]._replace(dtype=tensor.dtype) for tensor in self.plan.tensors}
            stored = self.library.state_dict(self.converted.weights.values(), or_ours=not self.is_ours)
            scope = "the architecture is outside the known families, so no forward pass was run"
            config = read_mapping(Path(self.converted.configs["config.json"]))
            failures = config_differences(json.loads(self.index.model.hf_config), config)
        else:
            planned, stored = self.planned(), self.open(self.converted)
            scope = "the mapping, config and tokenizer were not checked"
            failures = []
        storage, storage_failures = StorageCheck(planned, stored, is_ours=self.is_ours).finish()
        failures += storage_failures
        if self.is_opaque and (self.is_ours or self.converted.tokenizer.keys() - {GENERATION}):
            failures += compare_copies(self.index.tokenizer, self.converted.tokenizer)
        verdict = f"passed the storage check only: {storage.values:,} values match bit for bit; {scope}"
        return Record(not failures, level, failed(failures) or verdict, failures, self.library.notes, storage=storage)

    def tokenizers(self, ids: TokenIds, rows: int) -> tuple[list[str], list[str]]:
        converted, source = self.converted, self.index.tokenizer
        gguf = str(converted.place) if converted.format == "gguf" else None
        found = describe(converted.tokenizer, ids, None, gguf, scaled_rope=source.scaled_rope)
        failures, notes = compare_tokenizers(source, found, rows)
        if self.is_ours and source.kind and not found.kind:
            failures.append("the tokenizer is missing")
        return failures, notes

    def full(self) -> Record:
        try:
            source = self.side(self.index.source.checkpoint)
        except _MISFITS as error:
            raise InputError(
                f"{self.index.source.checkpoint.place}: the source cannot be run: {_describe(error)}"
            ) from error
        network, stored = converted = self.side(self.converted)
        ours, theirs, scale = source.network.settings, network.settings, self.plan.residual_scale
        planned = network.with_both_ends(self.planned())
        if not self.is_ours:
            stored = {name: weight for name, weight in stored.items() if name != "rope_freqs.weight"}
            if network.HEAD in stored:  # a tied head, written out
                planned.setdefault(network.HEAD, planned[network.EMBEDDING])
        check = StorageCheck(planned, stored, is_ours=self.is_ours, padded=(network.EMBEDDING, network.HEAD))

        eps = folded_eps(ours, theirs, scale) if self.plan.rounds_eps else None
        failures = list(setting_differences(ours, theirs, (eps or ours.eps) * scale**2))
        failures += end_differences(source, converted)
        sample, function, drift = seeded_sample(ours.vocab, ours.context), None, None
        if not check.misfits and ours.layers == theirs.layers:
            try:
                function, drift, found = compare_functions(source, converted, check, sample, scale, eps)
            except _MISFITS as error:
                found = [_describe(error)]
            failures += found
        storage, storage_failures = check.finish()
        tokenizer_failures, notes = self.tokenizers(network.ids, theirs.vocab)
        failures += storage_failures + tokenizer_failures

        verdict = failed(failures)
        if function and drift and not failures:
            verdict = (
                f"passed: logits within {function.max_error:.2g} of the source's (tolerance {function.tolerance:.2g}), "
                f"{storage.values:,} values match bit for bit, drift KL {drift.kl:.2g}, top-1 {drift.top1:.0%}"
            )
            if function.eps:
                notes.append(f"logits were compared at eps {function.eps:g}, which is {function.eps_error:.2g} off")
        notes = self.library.notes + notes
        return Record(not failures, "full", verdict, failures, notes, *sample, function, storage, drift)


def run_checks(index: Index, plan: Plan, converted: Checkpoint, level: Level, threads: int, *, is_ours: bool) -> Record:
    """`is_ours` says that `converted` was written from `plan`, and so must follow it to the letter."""
    torch.set_num_threads(threads)
    with torch.no_grad(), _Verification(index, plan, converted, is_ours) as verification:
        try:
            if level == "full" and index.model.architecture:
                return verification.full()
            return verification.storage_only(level)
        except _MISFITS as error:
            return Record(False, level, failed([_describe(error)]), [_describe(error)])
