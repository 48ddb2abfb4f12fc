"""The function and drift checks, in one walk through the layers."""

import math

import torch
from torch import Tensor

from ckptflow.verification.ends import table_differences
from ckptflow.verification.passes import Arena, Pass, Side
from ckptflow.verification.record import Drift, Function
from ckptflow.verification.sample import Sample
from ckptflow.verification.settings import same_rope
from ckptflow.verification.storage import StorageCheck

ROUNDINGS = 128  # how many float32 steps of the largest logit one layer may be off: see docs/verification.md


def relative_tolerance(layers: int) -> float:
    return ROUNDINGS * torch.finfo(torch.float32).eps * math.sqrt(layers + 1)


def _position_errors(reference: Pass, other: Pass, scale: float) -> Tensor:
    lengths: Tensor = reference.hidden.norm(dim=-1)
    errors: Tensor = (other.hidden / scale - reference.hidden).norm(dim=-1)
    return errors / lengths.clamp_min(1e-30)


def _hidden_error(reference: Pass, other: Pass, scale: float) -> float:
    return float(_position_errors(reference, other, scale).max())


def _without_noise(reference: Pass, other: Pass, scale: float) -> Tensor:
    """Real models magnify float32 noise a hundredfold at a few positions, so only a larger difference is carried on."""
    is_noise = _position_errors(reference, other, scale) <= relative_tolerance(0)
    return torch.where(is_noise[:, None], reference.hidden * scale, other.hidden)


def _largest(logits: Tensor, less: Tensor | None = None) -> float:
    """A position at a time: with a large vocabulary, a whole copy would outweigh a small model's layer."""
    rows = logits if less is None else (ours - theirs for ours, theirs in zip(logits, less, strict=True))
    return float(torch.stack([row.abs().max() for row in rows]).max())


def _drift(source: Tensor, stored: Tensor, layer_errors: list[float]) -> Drift:
    divergences = []
    for ours, theirs in zip(source, stored, strict=True):
        p, q = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
        divergences.append(float((p.exp() * (p - q)).sum()))
    top1 = float((source.argmax(-1) == stored.argmax(-1)).double().mean())
    return Drift(max(sum(divergences) / len(divergences), 0.0), top1, _largest(source, stored), layer_errors)


def compare_functions(
    source: Side, converted: Side, storage: StorageCheck, sample: Sample, scale: float, folded_eps: float | None
) -> tuple[Function, Drift, list[str]]:
    """`scale` is what the converted model's hidden state is multiplied by, and `folded_eps` what that makes of eps."""
    ours, theirs, arena = source.network.settings, converted.network.settings, Arena()
    rope = ours.rope if same_rope(ours.rope, theirs.rope) else theirs.rope
    original = Pass(*source, sample, ours.eps, ours.rope)
    expected = Pass(*source, sample, folded_eps, ours.rope) if folded_eps else original
    planned = Pass(converted.network, storage.watched, sample, theirs.eps, rope)
    stored = Pass(*converted, sample, theirs.eps, rope)
    failures = list(table_differences(source, Side(planned.network, planned.weights), scale))

    errors, drifts = [_hidden_error(expected, planned, scale)], [_hidden_error(original, stored, scale)]
    for layer in range(ours.layers):
        in_step = torch.equal(planned.hidden, stored.hidden)
        planned.hidden = _without_noise(expected, planned, scale)
        tensors = arena.load(source.weights, source.network.layer_names(layer))
        for each in {original, expected}:
            each.advance(layer, tensors)
        tensors.clear()
        names = converted.network.layer_names(layer)
        planned.advance(layer, arena.load(planned.weights, names))
        if in_step and storage.rounded.isdisjoint(names.values()):
            stored.hidden = planned.hidden
        else:
            stored.advance(layer, arena.load(stored.weights, names, only=storage.rounded))
        errors.append(_hidden_error(expected, planned, scale))
        drifts.append(_hidden_error(original, stored, scale))
    del arena

    source_logits, planned_logits = original.logits(ours.vocab), planned.logits(ours.vocab)
    expected_logits = expected.logits(ours.vocab) if folded_eps else source_logits
    stored_logits = stored.logits(ours.vocab) if storage.rounded else planned_logits
    function = Function(
        max_error=_largest(expected_logits, planned_logits),
        tolerance=relative_tolerance(ours.layers) * _largest(expected_logits),
        layer_errors=errors,
        eps=folded_eps,
        eps_error=_largest(expected_logits, source_logits) if folded_eps else None,
    )
    drift = _drift(source_logits, stored_logits, drifts)
    if not math.isfinite(_largest(source_logits)):
        failures.append("the source's own logits are not finite in float32, so nothing can be compared with them")
    elif not function.max_error <= function.tolerance:
        failures.append(
            f"logits differ by {function.max_error:.3g}, against a tolerance of {function.tolerance:.3g}; "
            f"the first to diverge is {_first_divergence(errors)}"
        )
    elif not math.isfinite(drift.max_error):
        failures.append("the stored weights give logits that are not finite")
    return function, drift, failures


def _first_divergence(errors: list[float]) -> str:
    for step, error in enumerate(errors):
        if not error <= relative_tolerance(step):
            return f"{f'layer {step - 1}' if step else 'the embedding'} (relative error {error:.3g})"
    return "the final norm or the head"
