"""LitGPT: `lit_model.pth` and `model_config.yaml`."""

from pathlib import Path
from typing import Any

from ckptflow.architectures.llama import LLAMA
from ckptflow.bindings.fitting import fit
from ckptflow.containers.registry import read_state_dict
from ckptflow.errors import InputError
from ckptflow.formats.base import Claim, Format, canonical_tensors, family_of, only_file, spec_of
from ckptflow.formats.litgpt.keys import INERT, KEYS
from ckptflow.formats.litgpt.tokenizer import export
from ckptflow.formats.stating import as_each, obstacles_to, other_family, read_whole_spec, with_plainest_architecture
from ckptflow.plan.index import Index, Model
from ckptflow.plan.layout import Layout, Row
from ckptflow.plan.ops import Interleave, Stack
from ckptflow.plan.output import Plan, WeightFile
from ckptflow.plan.precision import with_dtypes
from ckptflow.records.checkpoint import Checkpoint, Listing
from ckptflow.records.documents import read_mapping
from ckptflow.records.settings import Overrides, Target
from ckptflow.spec import Spec, names
from ckptflow.spec.names import K, Q, V
from ckptflow.values.leftovers import refuse_derived_weights

FILE, CONFIG = "lit_model.pth", "model_config.yaml"
HELD = ("llama", "mistral", "qwen2", "qwen3")


def layout(spec: Spec) -> Layout:
    rows = [
        Row("transformer.wte.weight", names.EMBEDDING),
        Row("transformer.h.{i}.norm_1.weight", names.ATTENTION_NORM),
        Row("transformer.h.{i}.attn.qkv.*", Stack(Q, K, V)),
        Row("transformer.h.{i}.attn.attn.*", Interleave(Q, K, V, groups=spec.attention.kv_heads)),  # in older files
        Row("transformer.h.{i}.attn.norm_q.weight", names.Q_NORM),
        Row("transformer.h.{i}.attn.norm_k.weight", names.K_NORM),
        Row("transformer.h.{i}.attn.proj.*", names.OUT),
        Row("transformer.h.{i}.norm_2.weight", names.MLP_NORM),
        Row("transformer.h.{i}.mlp.fc_1.*", names.GATE),
        Row("transformer.h.{i}.mlp.fc_2.*", names.UP),
        Row("transformer.h.{i}.mlp.proj.*", names.DOWN),
        Row("transformer.ln_f.weight", names.FINAL_NORM),
        Row("lm_head.weight", names.HEAD),
    ]
    return Layout(spec, rows)


def claim(listing: Listing, named: str | None) -> Claim | None:
    name = FILE if named in (None, CONFIG) else str(named)
    if CONFIG in listing.names and name in listing.names and name.endswith((".pth", ".pt", ".ckpt")):
        return Claim([name], [CONFIG])
    return None


def _read_spec(path: Path, config: dict[str, Any]) -> Spec:
    for key, value in config.items():
        if value and key not in KEYS.key_names and key not in INERT:
            raise InputError(f"{path}: {key} is {value}, so this is not an architecture of the llama family")
    if "Gemma" in str(config.get("name")):
        raise InputError(f"{path}: `Gemma` in the name makes LitGPT change every norm; this is not a llama model")
    return with_plainest_architecture(as_each(read_whole_spec(path, KEYS, config, LLAMA.start), HELD))


def read(checkpoint: Checkpoint, overrides: Overrides) -> Model:
    path, config_path = only_file(checkpoint), Path(checkpoint.configs[CONFIG])
    refuse_derived_weights(stored := read_state_dict(path))
    spec = _read_spec(config_path, read_mapping(config_path))
    tensors = canonical_tensors(path, layout(spec), stored)
    return Model("litgpt", spec, dict(stored), tensors, description=family_of(spec), may_be_tied=True)


def obstacles(spec: Spec) -> list[str]:
    return other_family(spec, LLAMA.family) or obstacles_to(spec, KEYS, LLAMA.start)


def write(index: Index, target: Target) -> Plan:
    import yaml

    fitted = fit(spec_of(index), KEYS, LLAMA.start)
    views = layout(fitted.held).pack(fitted.tensors(index.model.tensors))
    tensors = with_dtypes(index.model, views, target, FORMAT.dtypes)
    config = KEYS.write(fitted.held) | {"name": "converted"}
    return Plan(target, [WeightFile(FILE, "torch-zip", tensors)], {CONFIG: yaml.safe_dump(config, encoding="utf-8")})


def usage(location: str, model: dict[str, Any]) -> str:
    return f"llm = litgpt.LLM.load({location!r})"


FORMAT = Format("litgpt", HELD, claim, read, obstacles, write, export, usage)
