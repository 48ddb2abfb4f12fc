"""PEFT's LoRA, as a `PeftModel` runs it before any merge."""

import re
from functools import partial
from math import sqrt
from typing import Any

import torch
from torch import Tensor

from ckptflow.containers.state_dict import bare, unwrapped
from ckptflow.verification import shaping
from ckptflow.verification.training.loading import in_memory, ties_embeddings
from ckptflow.verification.training.lora import changed_from, misfit, whole, with_lora
from ckptflow.verification.weight import Weight, Weights

_DOWN = re.compile(r"\.lora_(A\.weight|embedding_A)$")
_TOKENS = ".token_adapter.trainable_tokens_delta"
_NOT_SAVED_WHOLE = re.compile(r"\.(lora_|original_module\.|trainable_tokens_delta)")
_EMBEDDINGS = ("embed_tokens", "wte", "embed_in", "word_embeddings", "embeddings", "embedding", "shared")


def _is_named(module: str, names: Any) -> bool:
    return any(module == name or module.endswith(f".{name}") for name in names or ())


def _key(name: str) -> str:
    return re.sub(r"^gpt_neox\.|\b(language_)?model\.", "", bare(name)).replace("embed_out.", "lm_head.")


def _with_rows(base: Weight, ids: list[int], trained: Weight) -> Weight:
    def values(rows: range) -> Tensor:
        block = base.values(rows).float().clone()
        for row, token in zip(whole(trained), ids, strict=True):
            if token in rows:
                block[token - rows.start] = row
        return block

    return Weight(base.shape, "float32", values, is_computed=True)


class _PeftModel:
    def __init__(self, config: dict[str, Any], base: Weights, settings: dict[str, Any], tensors: Weights) -> None:
        self.config, self.settings = dict(config), settings
        self.tensors = {unwrapped(key).removeprefix("base_model.model."): value for key, value in tensors.items()}
        self.modules = [_DOWN.sub("", key) for key in self.tensors if _DOWN.search(key)]
        self.saved = {
            re.sub(r"(base_layer|token_adapter|modules_to_save)\.", "", key): value
            for key, value in self.tensors.items()
            if not _NOT_SAVED_WHOLE.search(key)
        }
        known = {_key(name) for name in base} | {"lm_head.weight"}
        if not known.issuperset(map(_key, [*self.saved, *map(self._target, self.modules)])):
            loaded, extras = in_memory(config, base)
            base = loaded | extras
        self.weights, self.names = dict(base), {_key(name): name for name in base}

    def _name(self, name: str) -> str:
        if _key(name) not in self.names:
            raise misfit(name)
        return self.names[_key(name)]

    def _target(self, module: str) -> str:
        """PEFT wraps experts once for each targeted parameter, so the last one's wrapper is the outermost."""
        owner, _, wrapped = module.partition(".base_layer")
        if not owner.endswith(".experts"):
            return f"{module}.weight"
        if module == owner and _is_named(f"{owner}.down_proj", self.settings.get("target_parameters")):
            return f"{owner}.down_proj"
        return f"{owner}.gate_up_proj{wrapped}"

    def _setting(self, name: str, patterns: str, target: str) -> float:
        if not _is_named(target, self.settings.get("target_parameters")):
            target = target.removesuffix(".weight")
        for pattern, value in (self.settings.get(patterns) or {}).items():
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", target):
                return float(value)
        return float(self.settings.get(name, 8))

    def _set_config(self, **fields: Any) -> None:
        if text := self.config.get("text_config"):
            self.config["text_config"] = text | fields
            fields = {key: value for key, value in fields.items() if key in self.config or key != "vocab_size"}
        self.config |= fields

    def _trained_tokens(self) -> dict[str, tuple[list[int], Weight]]:
        ids, found = self.settings.get("trainable_token_indices"), {}
        for module in [key.removesuffix(_TOKENS) for key in self.tensors if key.endswith(_TOKENS)]:
            own = (
                next(value for key, value in ids.items() if _is_named(module, [key])) if isinstance(ids, dict) else ids
            )
            found[self._name(module.replace(".base_layer", "") + ".weight")] = (
                list(own or ()),
                self.tensors[module + _TOKENS],
            )
        return found

    def load_saved_tensors(self) -> None:
        """A tied pair is one parameter. `modules_to_save` copies it, and an adapter wraps one of its two modules."""
        weights, config = self.weights, self.config
        private = tuple(f"{module}.weight" for module in self.settings.get("modules_to_save") or ())
        embedding = next((self.names[f"{key}.weight"] for key in _EMBEDDINGS if f"{key}.weight" in self.names), "")
        has_head = "lm_head.weight" in self.names
        is_tied = embedding and ties_embeddings(config, default=not has_head)
        head = self.names.setdefault("lm_head.weight", "lm_head.weight")
        if is_tied and not has_head:
            weights[head] = weights[embedding]
        saved = {self._name(key): value for key, value in self.saved.items()}
        copied = {self._name(key) for key in self.saved if key.endswith(private)}
        wrapped, tokens = {self._name(self._target(module)) for module in self.modules}, self._trained_tokens()
        if is_tied:
            for end in {embedding, head} & saved.keys() - copied:
                saved = {embedding: saved[end], head: saved[end]} | saved
            if embedding in tokens:
                tokens.setdefault(head, tokens[embedding])
            is_retied = self.settings.get("ensure_weight_tying") and {embedding, head} <= saved.keys()
            ids = [tokens.get(end, ([],))[0] for end in (embedding, head)]
            if {embedding, head} & (wrapped if is_retied else wrapped | copied) or ids[0] != ids[1]:
                self._set_config(tie_word_embeddings=False)
        if embedding in saved and saved[embedding].shape != weights[embedding].shape:
            self._set_config(vocab_size=saved[embedding].shape[0])
        weights |= saved
        weights |= {name: _with_rows(weights[name], *trained) for name, trained in tokens.items()}
        if is_tied and not has_head and self.config.get("tie_word_embeddings", True) and head not in saved:
            del weights[head]

    def _experts(self, base: Weight, a: Weight, b: Weight, scale: float, is_transposed: bool) -> Weight:
        count = base.shape[0]

        def down(n: int) -> Tensor:
            return torch.unflatten(whole(a), 0, (count, -1))[n]

        def up(n: int) -> Tensor:
            return torch.unflatten(whole(b), 1, (-1, count))[:, :, n]

        def adapted(n: int, expert: Weight) -> Weight:
            if is_transposed:
                return with_lora(expert, lambda: down(n).T, lambda: up(n).T, scale)
            return with_lora(expert, partial(up, n), partial(down, n), scale)

        return shaping.stacked([adapted(n, expert) for n, expert in enumerate(shaping.experts(base))])

    def _experts_are_transposed(self) -> bool:
        for module in self.modules:
            shape, b = self.weights[self._name(self._target(module))].shape, self.tensors.get(f"{module}.lora_B.weight")
            if b and len(shape) == 3 and shape[1] != shape[2]:
                return b.shape[0] != shape[1]
        return self.config.get("model_type") == "gpt_oss"

    def add_adapters(self) -> None:
        experts_are_transposed = self._experts_are_transposed()
        has_conv1d = self.settings.get("fan_in_fan_out") or self.config.get("model_type") in ("gpt2", "openai-gpt")
        for module in self.modules:
            target = self._target(module)
            name, own = self._name(target), lambda part, module=module: self.tensors.get(f"{module}.lora_{part}")
            base, rank = self.weights[name], self._setting("r", "rank_pattern", target)
            scale = self._setting("lora_alpha", "alpha_pattern", target)
            scale /= sqrt(rank) if self.settings.get("use_rslora") else rank
            a, b = own("A.weight") or own("embedding_A"), own("B.weight") or own("embedding_B")
            if not a or not b:
                raise misfit(module)
            magnitudes = own("magnitude_vector") or own("magnitude_vector.weight")
            if len(base.shape) == 3:
                self.weights[name] = self._experts(base, a, b, scale, experts_are_transposed)
            elif own("embedding_A") or (has_conv1d and re.search(r"\.(c_\w+|q_attn)$", module)):
                self.weights[name] = with_lora(base, partial(_turned, a), partial(_turned, b), scale, magnitudes, 1)
            else:
                self.weights[name] = with_lora(base, partial(whole, b), partial(whole, a), scale, magnitudes)
            if bias := own("B.bias"):
                name = self._name(f"{module}.bias")
                self.weights[name] = with_lora(self.weights[name], partial(_column, bias), partial(torch.eye, 1), scale)


def _turned(weight: Weight) -> Tensor:
    return whole(weight).T


def _column(weight: Weight) -> Tensor:
    return whole(weight)[:, None]


def adapted(
    config: dict[str, Any], base: Weights, settings: dict[str, Any], tensors: Weights
) -> tuple[dict[str, Any], Weights]:
    model = _PeftModel(config, base, settings, tensors)
    before = dict(model.weights)
    model.load_saved_tensors()
    resized = dict(model.weights)
    model.add_adapters()
    for name, weight in model.weights.items():
        original = before[name] if name in before and before[name].shape == weight.shape else resized[name]
        if original is not weight:
            model.weights[name] = changed_from(original, weight)
    return model.config, model.weights
