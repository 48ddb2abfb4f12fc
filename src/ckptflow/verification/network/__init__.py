"""transformers' own model for a reading, which holds no weights: it reads a block of rows at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ckptflow.errors import some
from ckptflow.verification.errors import MismatchError, NotRunnableError, refusals_of_transformers
from ckptflow.verification.network.building import build, decoder_layers, fill_buffers, with_computed_buffers
from ckptflow.verification.network.lazy import Binding, Key, LazyParameter, Multiply
from ckptflow.verification.network.loading import load
from ckptflow.verification.network.rope import Rope, fill_ropes, is_rotary
from ckptflow.verification.readings.base import Reading
from ckptflow.verification.sample import Sample
from ckptflow.verification.weight import Weight, Weights
from ckptflow.verification.workers import Workers

HEAD = "lm_head.weight"
_CANNOT_RUN = "transformers cannot run it"


class _HeadReachedError(BaseException):
    """Ends a forward pass early, with the head's input."""


class Network:
    """Weights are named as in the text model, with no prefix, so that a text tower matches a plain model."""

    def __init__(self, reading: Reading, workers: Workers, *, may_lack_head: bool = False) -> None:
        """Without a head, as in an embedding model, the embedding may stand in for it."""
        self._model = model = build(reading.config)
        self._workers, self._may_lack_head = workers, may_lack_head
        self.config = model.config.get_text_config()
        self._layers_name, self._layers = decoder_layers(model)
        self._head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        paths = {module: name for name, module in model.named_modules()}
        if not isinstance(self._head, nn.Linear) or not isinstance(embedding, nn.Embedding):
            raise MismatchError("transformers' model has no plain embedding and head")
        self._head_name = paths[self._head]
        self.embedding = self._short(f"{paths[embedding]}.weight")
        self.layers, self.vocab = len(self._layers), self._head.out_features
        self.ropes: dict[str, Rope] = {}  # by layer type, or under "" where all layers share one
        for owner, module in with_computed_buffers(model):
            if is_rotary(module):
                self.ropes = fill_ropes(owner, module, reading.rope_divisors) | self.ropes
            else:
                fill_buffers(owner, module)
        if reading.adjust:
            reading.adjust(model)
        self._binding, self._shapes = Binding({}), {}
        for name, tensor in model.state_dict().items():
            self._shapes[name] = shape = tuple(tensor.shape)
            path, _, attribute = name.rpartition(".")
            module = model.get_submodule(path)
            place = module._parameters if attribute in module._parameters else module._buffers
            place[attribute] = LazyParameter(self._binding, Key(self._short(name)), shape, tensor.dtype)
        self.extras: Weights = {}  # the tensors that the model has no place for
        self._outputs: dict[nn.Module, Any] = {}
        self._inputs: dict[str, Any] = {}
        self._bind(reading.weights)

    def _short(self, name: str) -> str:
        if name.startswith(f"{self._head_name}."):
            return "lm_head" + name.removeprefix(self._head_name)
        return name.removeprefix(self._layers_name.rpartition(".")[0] + ".")

    def as_loaded(self, weights: Weights) -> Weights:
        """A checkpoint's weights under the names and in the shapes that transformers gives them in memory."""
        loaded, extras = load(self._model, self._shapes, weights)
        return loaded | extras

    @contextmanager
    def using(self, weights: Weights) -> Iterator[None]:
        """Run with other weights for a while. They are named as in a checkpoint."""
        before = self.weights, self.extras
        try:
            self._bind(weights)
            yield
        finally:
            self._binding.weights, self.extras = before

    @property
    def weights(self) -> Weights:
        return self._binding.weights

    def _bind(self, weights: Weights) -> None:
        loaded, self.extras = load(self._model, self._shapes, weights)
        for name, weight in loaded.items():
            if weight.shape != (shape := self._shapes.get(name, weight.shape)):
                found = f"{weight.shape[0]} rows" if weight.shape[1:] == shape[1:] else f"shape {list(weight.shape)}"
                raise MismatchError(f"the config does not fit the tensors: {name} has {found}, not {list(shape)}")
        self._binding.weights = {self._short(name): weight for name, weight in loaded.items()}
        self.has_head = HEAD in self.weights
        if self._may_lack_head and self.embedding in self.weights:
            self.weights.setdefault(HEAD, self.weights[self.embedding])
        is_text_only = self.config is self._model.config
        needed = (name for name in self._shapes if is_text_only or self._short(name) != name)
        if missing := [name for name in needed if self._short(name) not in self.weights]:
            raise MismatchError(f"transformers finds these tensors missing: {some(missing)}")

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The config's fields, without leftover keys that its class never reads."""
        stated = vars(self.config)
        declared = {field.name: stated[field.name] for field in fields(self.config) if field.name in stated}
        aliases = {alias: declared[name] for alias, name in self.config.attribute_map.items() if name in declared}
        return declared | aliases | {"is_causal": stated.get("is_causal") is not False}

    @property
    def is_tied(self) -> bool:
        """By its config, whatever the weights are."""
        return bool(self._model.get_expanded_tied_weights_keys(all_submodels=True))

    def same_class(self, other: "Network") -> bool:
        return type(self._model) is type(other._model)

    @property
    def used(self) -> set[str]:
        return self._binding.used

    @property
    def tables(self) -> set[str]:
        return self._binding.tables

    def multiply(self, key: Key, *arguments: Any) -> Tensor:
        return self._workers.multiply(*arguments)

    def _ancestors_of_layers(self) -> Iterator[nn.Module]:
        path = self._layers_name
        while (path := path.rpartition(".")[0]) and not self._head_name.startswith(f"{path}."):
            yield self._model.get_submodule(path)

    def run(
        self,
        sample: Sample,
        between: Callable[[Tensor], Tensor] = lambda hidden: hidden,
        multiply: Multiply | None = None,
    ) -> Tensor:
        """The head's input, as [tokens, width]. `between` may change the hidden state before and after each layer."""

        def before(module: nn.Module, args: Any, kwargs: Any) -> Any:
            if args:
                return (between(args[0]), *args[1:]), kwargs
            return args, kwargs | {"hidden_states": between(kwargs["hidden_states"])}

        def after(module: nn.Module, args: Any, output: Any) -> Any:
            return between(output) if isinstance(output, Tensor) else (between(output[0]), *output[1:])

        def stop(module: nn.Module, args: Any) -> None:
            raise _HeadReachedError(args[0])

        self._binding.multiply = multiply or self.multiply
        tokens = torch.tensor([sample.tokens])
        # Without a mask, transformers would take the gaps in the positions for packed sequences.
        self._inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
        self._inputs["position_ids"] = torch.tensor([sample.positions])
        with ExitStack() as hooks, torch.no_grad(), refusals_of_transformers(_CANNOT_RUN):
            hooks.enter_context(self._layers[0].register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(self._head.register_forward_pre_hook(stop))
            for layer in dict.fromkeys(self._layers):
                hooks.enter_context(layer.register_forward_hook(after))
            for module in self._ancestors_of_layers():
                hooks.enter_context(module.register_forward_hook(lambda m, _, out: self._outputs.update({m: out})))
            try:
                self._model(**self._inputs)
            except _HeadReachedError as reached:
                hidden: Tensor = reached.args[0]
                if self._outputs and hidden.shape[:-1] == tokens.shape:
                    return hidden[0]
        raise NotRunnableError("transformers' model does not end in a head that takes one state for each token")

    def scores(self, hidden: Tensor) -> Tensor:
        """The head's output. `logits` finishes it."""
        self._binding.multiply = self.multiply
        with torch.no_grad():
            found: Tensor = self._head(hidden)
        return found

    def logits(self, scores: Tensor) -> Tensor:
        """What the model makes of some rows of `scores`, with its scale or soft cap.

        The last pass is played again with the layers' output and the head's given, so that few logits exist at once.
        """
        if not self._outputs:  # any pass will do, so this one reads no matrix
            self.run(Sample([0], [0], 1), multiply=_zeros)
        given = self._outputs | {self._head: scores[None].clone()}
        try:
            for module, output in given.items():
                module.forward = partial(_constant, output)
            with torch.no_grad(), refusals_of_transformers(_CANNOT_RUN):
                found: Tensor = self._model(**self._inputs).logits[0]
        finally:
            for module in given:
                with suppress(AttributeError):
                    del module.forward
        return found


def _zeros(key: Key, inputs: Tensor, weight: Weight, transposed: bool) -> Tensor:
    return torch.zeros(len(inputs), weight.shape[transposed])


def _constant(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value
