"""The function check: the source's logits against those of the planned tensors, before any rounding.

The source runs a layer ahead, on a thread of its own. Where the planned model then multiplies the same inputs by the
same weights, it is given the source's product. That halves the arithmetic, and makes both choose the same experts.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ckptflow.verification.closeness import is_noise, position_errors, relative_tolerance
from ckptflow.verification.errors import MismatchError, NotRunnableError
from ckptflow.verification.logits import largest_logit_and_error, logit_pairs
from ckptflow.verification.network import Network
from ckptflow.verification.network.lazy import Key
from ckptflow.verification.record import Function
from ckptflow.verification.sample import Sample
from ckptflow.verification.weight import Weight
from ckptflow.verification.workers import Workers, running_ahead


class Trace(NamedTuple):
    """What drift needs of the source's pass."""

    sample: Sample
    states: list[Tensor]  # after the embedding, then after each layer
    final: Tensor  # the head's input


def trace_of(source: Network, sample: Sample) -> Trace:
    states = []

    def keep(hidden: Tensor) -> Tensor:
        states.append(hidden.clone())
        return hidden

    return Trace(sample, states, source.run(sample, keep))


class _Product(NamedTuple):
    inputs: Tensor
    weight: Weight
    transposed: bool
    outputs: Tensor


class _Step(NamedTuple):
    """One layer of the source's pass; or what comes before the first, or after the last."""

    products: dict[Key, _Product]
    hidden: Tensor
    is_last: bool = False


def _lead(source: Network, sample: Sample, put: Callable[[_Step], None]) -> None:
    products: dict[Key, _Product] = {}

    def multiply(key: Key, inputs: Tensor, weight: Weight, transposed: bool) -> Tensor:
        outputs = source.multiply(key, inputs, weight, transposed)
        products[key] = _Product(inputs.clone(), weight, transposed, outputs.clone())
        return outputs

    def between(hidden: Tensor) -> Tensor:
        put(_Step(products.copy(), hidden.clone()))
        products.clear()
        return hidden

    try:
        put(_Step(products, source.run(sample, between, multiply), is_last=True))
    except MismatchError as error:  # the source's fault, not the result's
        raise NotRunnableError(str(error)) from error


class _Follower:
    """The planned model's pass. `scale` is what its hidden state is multiplied by."""

    def __init__(self, take: Callable[[], _Step], workers: Workers, scale: float) -> None:
        self._take, self._workers, self._scale = take, workers, scale
        self.step = take()
        self.identical: set[Key] = set()
        self.states: list[Tensor] = []
        self.errors: list[float] = []

    def multiply(self, key: Key, inputs: Tensor, weight: Weight, transposed: bool) -> Tensor:
        known = self.step.products.pop(key, None)
        is_known = known and known.transposed == transposed and is_noise(known.inputs, inputs)
        if known and is_known and self._workers.are_identical(known.weight, weight):
            self.identical.add(key)
            return known.outputs
        return self._workers.multiply(inputs, weight, transposed)

    def between(self, hidden: Tensor) -> Tensor:
        """Real models magnify float32 noise a hundredfold at a few positions, so only larger errors are carried on."""
        if self.step.is_last:
            raise MismatchError("it runs more layers than the source")
        self.states.append(expected := self.step.hidden)
        errors = position_errors(expected, hidden / self._scale)
        self.errors.append(float(errors.max()))
        self.step = self._take()
        return torch.where((errors <= relative_tolerance(0))[..., None], expected * self._scale, hidden)


class Comparison(NamedTuple):
    function: Function
    trace: Trace
    identical: set[Key]  # weights that were found to be the source's, bit for bit
    failures: list[str]


def _identical_head(source: Network, planned: Network, workers: Workers) -> set[Key]:
    """Its weights, and an embedding that is tied to it on both sides; nothing if any differs."""
    names = {name for network in (source, planned) for name in network.weights if name.startswith("lm_head.")}
    pairs = [(source.weights.get(name), planned.weights.get(name)) for name in names]
    if not all(first and second and workers.are_identical(first, second) for first, second in pairs):
        return set()
    embeddings = (source.weights[source.embedding], planned.weights.get(source.embedding))
    return {Key(name) for name in names} | ({Key(source.embedding)} if embeddings in pairs else set())


def _first_divergence(errors: list[float]) -> str:
    for step, error in enumerate(errors):
        if not error <= relative_tolerance(step):
            return f"{f'layer {step - 1}' if step else 'the embedding'} (relative error {error:.3g})"
    return "the final norm or the head"


def compare_functions(source: Network, planned: Network, sample: Sample, workers: Workers, scale: float) -> Comparison:
    with running_ahead(partial(_lead, source, sample)) as take:
        follower = _Follower(take, workers, scale)
        hidden = planned.run(sample, follower.between, follower.multiply)
        if not follower.step.is_last:
            raise MismatchError("it runs fewer layers than the source")
    if not follower.states:
        raise NotRunnableError("transformers' model does not call its layers one by one")
    final = follower.step.hidden
    head = _identical_head(source, planned, workers) if torch.equal(hidden, final) else set()
    largest, error = largest_logit_and_error(logit_pairs(source, final, planned, None if head else hidden))
    function, failures = Function(error, relative_tolerance(source.layers) * largest, follower.errors), []
    if not math.isfinite(largest):
        raise NotRunnableError("the source's own logits are not finite in float32")
    if not error <= function.tolerance:
        failures.append(
            f"logits differ by {error:.3g}, against a tolerance of {function.tolerance:.3g}; "
            f"the first to diverge is {_first_divergence(follower.errors)}"
        )
    return Comparison(function, Trace(sample, follower.states, final), follower.identical | head, failures)
