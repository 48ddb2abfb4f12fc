"""PEFT's LoRA, in all its forms, as updates to the tensors of its base."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from ckptflow.containers.dtypes import FLOATS
from ckptflow.containers.registry import read_state_dict
from ckptflow.containers.state_dict import unwrapped
from ckptflow.containers.stored import Stored
from ckptflow.errors import InputError
from ckptflow.values.adapters.base_model import BaseModel
from ckptflow.values.adapters.experts import ExpertsLora, add_experts
from ckptflow.values.adapters.peft_config import PeftConfig, read_peft_config
from ckptflow.values.contents import Contents
from ckptflow.values.listings import PEFT_CONFIG, PEFT_WEIGHTS
from ckptflow.values.names import is_conv1d, published_name
from ckptflow.values.tensors import Joined, Part, Update

_HEAD = "lm_head.weight"
_KEY = re.compile(
    r"(?P<module>.+)\.(?:lora_(?P<role>[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector)(?:\.weight)?"
    r"|(?P<tokens>token_adapter\.trainable_tokens_delta))"
)
_LAYER = re.compile(r"(.*?\.)(\d+)(\..+)")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)")


def _ends_with_any(name: str, tails: list[str]) -> bool:
    return any(f".{name}".endswith(f".{tail}") for tail in tails)


class _Adapter:
    def __init__(self, path: Path, config: PeftConfig, base: Contents) -> None:
        self.path, self.config, self.base = path, config, BaseModel(path, base)
        self.loras: dict[str, dict[str, Stored]] = defaultdict(dict)  # by module and role
        self.tokens: dict[str, Stored] = {}  # by module
        self.followers: dict[str, str] = {}  # a head -> the embedding whose trained tokens it shares
        self.saved: dict[str, Stored] = {}  # whole tensors, which replace the base's
        for key, tensor in read_state_dict(path).items():
            name = unwrapped(key).removeprefix("base_model.model.")
            if not (match := _KEY.fullmatch(name)):
                if ".original_module." not in name:
                    self.saved[_WRAPPERS.sub("", name)] = tensor
            elif tensor.dtype not in (*FLOATS, "float64") or not all(tensor.shape):
                raise self.damaged(f"{key} is {tensor.dtype} {list(tensor.shape)}")
            elif match["tokens"]:
                self.tokens[match["module"].removesuffix(".base_layer")] = tensor
            else:
                self.loras[match["module"]][match["role"]] = tensor
        if not self.loras:
            raise self.damaged("it holds no LoRA matrices")

    def damaged(self, cause: str) -> InputError:
        return InputError(f"{self.path}: {cause}; save the adapter again, with its weights gathered from every rank")

    def _has_tied_ends(self, embedding: str) -> bool:
        """A config may leave this to its class. A tied head is then absent, or lies on the embedding's bytes."""
        fields, head = self.base.text_config | self.base.config, self.base.find(_HEAD)
        is_shared = not head or self.base.tensors[head] == self.base.tensors[embedding]
        return bool(fields.get("tie_word_embeddings", is_shared))

    def _token_ids(self, module: str) -> list[int]:
        ids = self.config.trainable_token_indices
        return ids if isinstance(ids, list) else next((v for k, v in ids.items() if _ends_with_any(module, [k])), [])

    def follow_tie(self) -> None:
        """What was saved of one side of a tied pair holds for both, and what was trained on one side unties them."""
        base = self.base
        if not base.embedding or not self._has_tied_ends(base.embedding):
            return
        modules = [*(name.removesuffix(".weight") for name in self.saved), *self.loras, *self.tokens]
        default = base.embedding.removesuffix(".weight")
        embedding = next((module for module in modules if base.find(f"{module}.weight") == base.embedding), default)
        head = next((module for module in modules if module.endswith(("lm_head", "embed_out"))), "lm_head")
        ends = [embedding, head]
        saved = [end for end in ends if f"{end}.weight" in self.saved]
        copies = [end for end in saved if end.endswith(tuple(self.config.modules_to_save))]
        tokens_differ = head in self.tokens and (
            embedding not in self.tokens or self._token_ids(head) != self._token_ids(embedding)
        )
        is_retied = self.config.ensure_weight_tying and saved == ends
        if tokens_differ or any(end in self.loras for end in ends) or (copies and not is_retied):
            if base.config.get("is_encoder_decoder"):
                raise InputError(
                    f"{self.path}: trains one use of the embedding that this encoder-decoder shares between several; "
                    "such an adapter runs only unmerged"
                )
            base.set_config("tie_word_embeddings", False)
        elif head not in saved and not base.find(_HEAD):
            self.tokens.pop(head, None)
            return
        if not base.find(_HEAD):
            tower = "language_model." if base.embedding.startswith("language_model.") else ""
            base.add_tensor(tower + published_name(_HEAD, base.config), base.tensors[base.embedding])
        if shared := [self.saved[f"{end}.weight"] for end in saved if end not in copies]:
            self.saved = {f"{end}.weight": shared[0] for end in ends} | self.saved
        if embedding in self.tokens and head not in self.tokens:
            self.followers[head] = embedding

    def replace_saved_tensors(self) -> None:
        base, rows = self.base, set()
        ends = {base.embedding, base.find(_HEAD), base.find("lm_head.bias")} - {None}
        for name, tensor in self.saved.items():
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

    def replace_trained_tokens(self) -> None:
        for module, source in ({module: module for module in self.tokens} | self.followers).items():
            rows, ids, name = self.tokens[source], self._token_ids(source), self.base.require(f"{module}.weight")
            tensor = self.base.tensors[name]
            if rows.shape != (len(ids), tensor.shape[-1]) or not all(0 <= n < tensor.shape[0] for n in ids):
                raise self.base.misfit(f"{name} is {list(tensor.shape)}, with no place for trainable_token_indices")
            parts = (Part(rows.rows(n, 1), top) for n, top in enumerate(ids))
            self.base.tensors[name] = Joined(tensor.shape, (Part(tensor), *parts))

    def _matrices(self, module: str, roles: dict[str, Stored]) -> tuple[Stored, Stored]:
        a, b = (roles.get(f"{side}.weight") or roles.get(f"embedding_{side}") for side in "AB")
        if not a or not b or len(a.shape) != 2 or len(b.shape) != 2 or a.shape[0] != b.shape[1]:
            raise self.damaged(f"{module} has no pair of matrices A and B (a convolution's cannot be merged)")
        if ("magnitude_vector" in roles, "B.bias" in roles) != (self.config.use_dora, self.config.lora_bias):
            raise self.damaged(f"the tensors of {module} disagree with use_dora or lora_bias in {PEFT_CONFIG}")
        return a, b

    def _parameter(self, module: str) -> str | None:
        """Keys omit the name of a targeted parameter. Each further one of a module wraps the one before it."""
        owner, depth = module.replace(".base_layer", ""), module.count(".base_layer")
        names = (f"{owner}.{parameter}" for parameter in ("gate_up_proj", "down_proj", "weight"))
        targets = [name for name in names if _ends_with_any(name, self.config.target_parameters)]
        if owner.endswith(".experts") or depth:
            targets = [name for name in targets if not name.endswith(".weight")]
            if depth >= len(targets):
                raise self.damaged(f"{module} is not among the target_parameters in {PEFT_CONFIG}")
            return targets[-1 - depth]
        return next((name for name in targets if name.endswith(".weight")), None)

    def _add_matrix(self, module: str, a: Stored, b: Stored, scale: float) -> None:
        base, roles = self.base, self.loras[module]
        shape, product = base.tensors[name := base.require(f"{module}.weight")].shape, (b.shape[0], a.shape[1])
        is_transposed = "embedding_A" in roles or is_conv1d(module, base.config, self.config.fan_in_fan_out)
        if shape != (expected := product[::-1] if is_transposed else product):
            raise base.misfit(f"{name} is {list(shape)} there, not {list(expected)}")
        vectors = [roles[role] for role in ("magnitude_vector", "B.bias") if role in roles]
        if any(vector.shape != b.shape[:1] for vector in vectors):
            raise self.damaged(f"the magnitudes or the bias of {module} have not the length {b.shape[0]}")
        if magnitudes := roles.get("magnitude_vector"):
            base.rescale(name, magnitudes, by_columns=is_transposed)
        elif is_transposed:
            a, b = b.transposed(), a.transposed()
        base.update(name, Update(b, a, scale))
        if bias := roles.get("B.bias"):
            if not (name_of_bias := base.find(f"{module}.bias")):
                raise InputError(
                    f"{self.path}: lora_bias gives {module} a bias, for which the base's layer has no place; "
                    "such an adapter runs only unmerged"
                )
            base.update(name_of_bias, Update(bias, None, scale))

    def add_updates(self) -> None:
        experts = []
        for module, roles in self.loras.items():
            (a, b), target = self._matrices(module, roles), self._parameter(module) or module
            rank, scale = self.config.rank(target), self.config.scale(target)
            is_experts = target != module and not target.endswith(".weight")
            if a.shape[0] % rank if is_experts else a.shape[0] != rank:
                raise InputError(
                    f"{self.path}: {target} has rank {a.shape[0]}, but {PEFT_CONFIG} says {rank}; "
                    "take both files from the same save"
                )
            if is_experts:
                experts.append(ExpertsLora(target, a, b, rank, scale))
            else:
                self._add_matrix(module, a, b, scale)
        add_experts(self.base, experts, tuple(map(int, re.findall(r"\d{1,4}", self.config.peft_version))))

    def refuse_bare_layers(self) -> None:
        """A deeper base of the same width takes every matrix that the adapter has, and is still another model."""
        config, fields = self.config, self.base.config | self.base.text_config
        depth = fields.get("num_hidden_layers") or fields.get("n_layer")
        if config.layers_to_transform is not None or config.exclude_modules or isinstance(config.target_modules, str):
            return
        stacks: dict[str, set[int]] = defaultdict(set)
        for match in filter(None, map(_LAYER.fullmatch, self.loras)):
            stacks[match[1]].add(int(match[2]))
        for match in filter(None, map(_LAYER.fullmatch, self.loras)):
            for layer in set(range(depth if isinstance(depth, int) and depth < 10_000 else 0)) - stacks[match[1]]:
                module = f"{match[1]}{layer}{match[3]}"
                if _ends_with_any(module, config.target_modules) and self.base.find(f"{module}.weight"):
                    raise self.base.misfit(
                        f"{PEFT_CONFIG} targets {module}, but the adapter has nothing for that layer"
                    )


def merged(files: Mapping[str, str], base: Contents) -> Contents:
    """`files` maps the names that `listings.find_adapter` gave to paths."""
    config = read_peft_config(Path(files[PEFT_CONFIG]))
    adapter = _Adapter(Path(next(files[name] for name in PEFT_WEIGHTS if name in files)), config, base)
    adapter.follow_tie()
    adapter.replace_saved_tensors()
    adapter.replace_trained_tokens()
    adapter.add_updates()
    adapter.refuse_bare_layers()
    return adapter.base.contents()
