"""Runs the checks that a level asks for, and gathers what they find."""

from math import prod

from msgspec.structs import replace

from ckptflow.errors import InputError
from ckptflow.records.settings import Level
from ckptflow.verification.closeness import computed_differences
from ckptflow.verification.errors import MismatchError, NotRunnableError
from ckptflow.verification.pair import Pair, Request
from ckptflow.verification.record import Record, failure, storage_verdict
from ckptflow.verification.shaping import forget_derived
from ckptflow.verification.workers import Meter, Workers, working

_UNCHECKED = "the mapping, config and tokenizer were not checked"


def _storage_only(pair: Pair, workers: Workers, level: Level, why_not_run: str | None) -> Record:
    """With a reason, the result is a copy of a model that cannot be run, and its other files are compared too."""
    request = pair.request
    planned, stored = pair.copied() if why_not_run else (pair.planned, pair.result.weights)
    meter = Meter(request.progress, sum(prod(weight.shape) for weight in planned.values()))
    storage, failures = pair.storage_check(planned, stored, meter).finish(workers)
    if why_not_run:
        if not pair.keeps_quantised_weights:
            failures += computed_differences(pair.source.weights, planned, workers)
        failures = [
            *pair.config_differences(is_runnable=False),
            *failures,
            *pair.tokenizer_differences(request.index.model.vocab),
        ]
    meter.finish()
    if request.text:
        pair.notes.append("drift was not measured on your text, since no forward pass was run")
    scope = f"no forward pass was run, because {why_not_run}" if why_not_run else _UNCHECKED
    record = failure(level, *failures) if failures else Record(True, level, storage_verdict(storage, scope))
    return replace(record, notes=pair.notes, storage=storage)


def _run(pair: Pair, workers: Workers, level: Level) -> Record:
    index = pair.request.index
    if pair.keeps_quantised_weights:
        return _storage_only(pair, workers, level, "the quantised weights are copied as they are")
    if level != "full":
        return _storage_only(pair, workers, level, "the level is `tensors`" if pair.keeps_names else None)
    from ckptflow.verification.full import FullCheck  # imports transformers, which takes seconds

    try:
        return FullCheck(pair, workers).run()
    except NotRunnableError as error:
        if not pair.keeps_names:
            raise InputError(f"{index.source.checkpoint.place}: the source cannot be run: {error}") from error
        reason = str(error)
    return _storage_only(pair, workers, level, reason)


def run_checks(request: Request, level: Level) -> Record:
    with Pair(request) as pair, working(request.threads) as workers:
        try:
            return _run(pair, workers, level)
        except MismatchError as error:
            return failure(level, str(error))
        finally:
            forget_derived()
