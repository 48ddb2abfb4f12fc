"""The level `full`: settings, function, storage, tokenizer and drift."""

import math
from functools import partial

from msgspec.structs import replace

from ckptflow.errors import InputError
from ckptflow.verification.cache import Cache, Proof
from ckptflow.verification.drift import sample_drift, text_drift
from ckptflow.verification.errors import MismatchError, NotRunnableError
from ckptflow.verification.function import compare_functions, trace_of
from ckptflow.verification.logits import largest_logit_and_error, logit_pairs
from ckptflow.verification.network import Network
from ckptflow.verification.pair import Pair
from ckptflow.verification.record import Drift, Record, failure, full_verdict
from ckptflow.verification.sample import WINDOW_TOKENS, default_sample, text_windows
from ckptflow.verification.settings import context_of, folded_eps, setting_differences, share_ropes
from ckptflow.verification.storage import StorageCheck
from ckptflow.verification.training import without_updates
from ckptflow.verification.unreached import extra_differences, head_differences, unreached_differences
from ckptflow.verification.workers import Meter, Workers, release_memory

_BYTES_PER_WINDOW = 4 * WINDOW_TOKENS  # an estimate, for progress


class FullCheck:
    def __init__(self, pair: Pair, workers: Workers) -> None:
        self._pair, self._workers, self._request = pair, workers, pair.request
        self._index, self._scale = pair.request.index, pair.request.plan.residual_scale
        self._source = self._source_network()
        release_memory()
        self._context = self._index.overrides.context or context_of(self._source)
        self._reading = pair.result.read(pair.result.weights)
        self._result = Network(self._reading, workers, may_lack_head=not self._source.has_head)
        self._eps = folded_eps(self._source, self._result, self._scale) if pair.request.plan.rounds_eps else None
        self._values = sum(math.prod(weight.shape) for weight in pair.planned.values())
        windows = -(-pair.request.text.stat().st_size // _BYTES_PER_WINDOW) if pair.request.text else 0
        self._meter = Meter(pair.request.progress, self._values * (2 + windows))
        self._failures: list[str] = []
        release_memory()

    def _source_network(self, **changes: object) -> Network:
        opened = self._pair.source
        try:
            reading = opened.read(opened.weights)
            return Network(reading._replace(config=reading.config | changes), self._workers, may_lack_head=True)
        except MismatchError as error:
            raise NotRunnableError(str(error)) from error

    def _vocab(self) -> int:
        """The tokens that both have. Another tool may drop rows that the tokenizer never reaches."""
        source, result = self._source.vocab, self._result.vocab
        if result < source and not (self._request.foreign and 0 < self._index.tokenizer.size <= result):
            self._failures.append(f"the vocabulary has {result} rows, but the source has {source}")
        return min(source, result)

    def _compare(self, planned: Network, vocab: int) -> tuple[Proof, list[str]]:
        source, workers, scale = self._source, self._workers, self._scale
        context = min(filter(None, (self._context, context_of(planned))), default=None)
        sample = default_sample(self._index.tokenizer, vocab, context)
        release_memory()
        expected = self._source_network(rms_norm_eps=self._eps) if self._eps else source
        function, trace, identical, failures = compare_functions(expected, planned, sample, workers, scale)
        failures += unreached_differences(expected, planned, identical, workers, scale)
        failures += extra_differences(source, planned, workers, keeps_all=self._pair.must_keep_every_tensor)
        if self._eps:
            at_folded_eps, trace = trace.final, trace_of(source, sample)
            _, eps_error = largest_logit_and_error(logit_pairs(source, trace.final, expected, at_folded_eps))
            function = replace(function, eps=self._eps, eps_error=eps_error)
        return Proof(function, trace), failures

    def _prove_function(self, storage: StorageCheck, vocab: int) -> Proof:
        request = self._request
        cache = Cache(request.cache, self._index, request.plan, self._reading) if request.cache else None
        if cache and (proof := cache.load()):
            return proof
        with self._result.using(self._pair.result.read(storage.watched).weights):
            proof, failures = self._compare(self._result, vocab)
        self._failures += failures
        if cache and not failures:
            cache.save(proof)
        return proof

    def _adapter_kl(self, proof: Proof) -> float:
        """The measure against which to judge what rounding cost of an adapter."""
        opened = self._pair.source
        base = Network(opened.read(without_updates(opened.weights)), self._workers, may_lack_head=True)
        return sample_drift(self._source, proof.trace, base, 1.0, lambda: None).kl

    def _storage_check(self, vocab: int) -> StorageCheck:
        pair = self._pair
        planned, stored = pair.planned, pair.result.weights
        if self._request.foreign and self._request.result.format == "hf" and planned.keys() != stored.keys():
            # Another tool may store experts apart or fused, or use a class's newer names.
            planned, stored = self._result.as_loaded(planned), self._result.as_loaded(stored)
        return pair.storage_check(planned, stored, self._meter, vocab)

    def _drift(self, proof: Proof, storage: StorageCheck, vocab: int) -> Drift:
        release_memory()
        is_same = storage.is_exact and proof.function.max_error == 0 and not self._eps
        stored, advance = None if is_same else self._result, self._meter.advance
        drift = sample_drift(
            self._source, proof.trace, stored, self._scale, partial(advance, self._values // len(proof.trace.states))
        )
        if stored and self._index.source.checkpoint.adapter and not self._request.text:
            drift = replace(drift, adapter_kl=self._adapter_kl(proof))
        if path := self._request.text:
            windows = text_windows(path, self._index.tokenizer, vocab, self._context)
            if not (on_text := text_drift(self._source, stored, windows, partial(advance, self._values))):
                raise InputError(f"{path}: holds no text")
            drift = replace(on_text, layer_errors=drift.layer_errors)
        if not math.isfinite(drift.max_error):
            self._failures.append("the stored weights give logits that are not finite")
        return drift

    def run(self) -> Record:
        pair, source, result, failures = self._pair, self._source, self._result, self._failures
        failures += setting_differences(source, result, context=self._context, eps=self._eps, scale=self._scale)
        failures += pair.config_differences(is_runnable=True)
        failures += head_differences(source, result, self._workers)
        tokenizer_failures, vocab = pair.tokenizer_differences(result.vocab), self._vocab()
        share_ropes(source, result)
        check = self._storage_check(vocab)
        proof = drift = None
        if not check.misfits:
            try:
                proof = self._prove_function(check, vocab)
            except MismatchError as error:
                failures.append(str(error))
        storage, storage_failures = check.finish(self._workers)
        failures += storage_failures + tokenizer_failures
        if proof and (self._request.foreign or not failures):  # of another tool's file, the cost is of interest anyway
            drift = self._drift(proof, check, vocab)
        self._meter.finish()
        if proof and drift and not failures:
            record = Record(True, "full", full_verdict(proof.function, storage, drift))
        else:
            record = failure("full", *failures)
        if proof:
            sample = proof.trace.sample
            record = replace(record, tokens=sample.tokens, positions=sample.positions, function=proof.function)
        if proof and self._eps:
            pair.notes.append(f"logits were compared at eps {self._eps:g}, which is {proof.function.eps_error:.2g} off")
        if not source.has_head:
            pair.notes.append("the source has no head, so its embedding stood in for one; drift says little about it")
        return replace(record, notes=pair.notes, storage=storage, drift=drift)
