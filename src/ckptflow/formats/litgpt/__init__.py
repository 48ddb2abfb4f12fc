"""LitGPT: `lit_model.pth` and `model_config.yaml`."""

from pathlib import Path
from typing import Any

from ckptflow.architectures import ARCHITECTURES
from ckptflow.architectures.llama import LLAMA
from ckptflow.bindings.fitting import fit
from ckptflow.containers.registry import read_state_dict
from ckptflow.errors import InputError, some
from ckptflow.formats.base import Claim, Format, canonical_tensors, family_of, only_file, spec_of
from ckptflow.formats.litgpt.keys import INERT, KEYS
from ckptflow.formats.litgpt.prompt_style import config_name
from ckptflow.formats.litgpt.tokenizer import export
from ckptflow.formats.stating import as_each, obstacles_to, other_family, read_whole_spec, with_plainest_architecture
from ckptflow.plan.index import Index, Model
from ckptflow.plan.layout import Layout, Row
from ckptflow.plan.ops import Interleave, Stack
from ckptflow.plan.output import Plan, WeightFile
from ckptflow.plan.precision import with_dtypes
from ckptflow.records.checkpoint import Checkpoint, Listing
from ckptflow.records.documents import read_mapping
from ckptflow.records.manifest import Manifest
from ckptflow.records.settings import Overrides, Target
from ckptflow.spec import Spec, names
from ckptflow.spec.names import K, Q, V
from ckptflow.values.adapters.litgpt import merged
from ckptflow.values.leftovers import refuse_derived_weights

FILE, CONFIG = "lit_model.pth", "model_config.yaml"
# The plainest first, since its files do not say which of these a model is.
HELD = (
    *("llama", "mistral", "qwen2", "qwen3", "phi3", "mixtral", "qwen3_moe"),
    *("gemma2", "gemma3_text", "olmo2", "gpt_neox"),
)


def layout(spec: Spec) -> Layout:
    rows = [
        Row("transformer.wte.weight", names.EMBEDDING),
        Row("transformer.h.{i}.norm_1.*", names.ATTENTION_NORM),
        Row("transformer.h.{i}.attn.qkv.*", Stack(Q, K, V)),
        Row("transformer.h.{i}.attn.attn.*", Interleave(Q, K, V, groups=spec.attention.kv_heads)),  # in older files
        Row("transformer.h.{i}.attn.norm_q.weight", names.Q_NORM),
        Row("transformer.h.{i}.attn.norm_k.weight", names.K_NORM),
        Row("transformer.h.{i}.attn.proj.*", names.OUT),
        Row("transformer.h.{i}.post_attention_norm.*", names.POST_ATTENTION_NORM),
        Row("transformer.h.{i}.norm_2.*", names.MLP_NORM),
        Row("transformer.h.{i}.mlp.fc_1.*", names.GATE),
        Row("transformer.h.{i}.mlp.fc_2.*" if spec.mlp.gated else "transformer.h.{i}.mlp.fc.*", names.UP),
        Row("transformer.h.{i}.mlp.proj.*", names.DOWN),
        Row("transformer.h.{i}.mlp.gate.weight", names.ROUTER),
        Row("transformer.h.{i}.mlp.experts.{e}.fc_1.weight", names.EXPERT_GATE),
        Row("transformer.h.{i}.mlp.experts.{e}.fc_2.weight", names.EXPERT_UP),
        Row("transformer.h.{i}.mlp.experts.{e}.proj.weight", names.EXPERT_DOWN),
        Row("transformer.h.{i}.post_mlp_norm.*", names.POST_MLP_NORM),
        Row("transformer.ln_f.*", names.FINAL_NORM),
        Row("lm_head.weight", names.HEAD),
    ]
    return Layout(spec, rows)


def claim(listing: Listing, named: str | None) -> Claim | None:
    name = FILE if named in (None, CONFIG) else str(named)
    if CONFIG in listing.names and name in listing.names and name.endswith((".pth", ".pt", ".ckpt")):
        return Claim([name], [CONFIG])
    return None


def _foreign_settings(spec: Spec) -> list[str]:
    """Those that its architecture cannot have. A bias too many is none, since LitGPT's own flags force some."""
    architecture = ARCHITECTURES[spec.architecture]
    return [lost for lost in fit(spec, architecture.hf, architecture.start).lost if not lost.endswith("bias")]


def _read_spec(path: Path, config: dict[str, Any]) -> Spec:
    """LitGPT's one class can mix features freely. Only the mixes that have an architecture's name are read."""
    for key, value in config.items():
        if value and key not in KEYS.key_names and key not in INERT:
            raise InputError(f"{path}: {key} is {value}, which changes the model's function and is not handled")
    specs = list(as_each(read_whole_spec(path, KEYS, config, LLAMA.start), HELD))
    if fitting := [spec for spec in specs if not _foreign_settings(spec)]:
        return with_plainest_architecture(fitting)
    keys = some(dict.fromkeys(KEYS.key_for(lost) or lost for lost in min(map(_foreign_settings, specs), key=len)))
    raise InputError(f"{path}: no architecture that ckptflow knows has these settings; the nearest differs in {keys}")


def read(checkpoint: Checkpoint, overrides: Overrides) -> Model:
    path, config_path = only_file(checkpoint), Path(checkpoint.configs[CONFIG])
    refuse_derived_weights(base := read_state_dict(path))
    config, stored, notes, _ = merged(checkpoint, read_mapping(config_path), base)
    spec = _read_spec(config_path, config)
    tensors = canonical_tensors(path, layout(spec), stored)
    return Model("litgpt", spec, stored, tensors, description=family_of(spec), may_be_tied=True, notes=list(notes))


def obstacles(spec: Spec) -> list[str]:
    if spec.architecture in HELD:
        return obstacles_to(spec, KEYS, LLAMA.start)
    unknown = [f"LitGPT has no {spec.architecture} models"]
    return other_family(spec, LLAMA.family) or obstacles_to(spec, KEYS, LLAMA.start) or unknown


def write(index: Index, target: Target) -> Plan:
    import yaml

    fitted = fit(spec_of(index), KEYS, LLAMA.start)
    views = layout(fitted.held).pack(fitted.tensors(index.model.tensors))
    tensors = with_dtypes(index.model, views, target, FORMAT.dtypes)
    config = KEYS.write(fitted.held) | {"name": config_name(index, bool(fitted.held.norms.offset))}
    return Plan(target, [WeightFile(FILE, "torch-zip", tensors)], {CONFIG: yaml.safe_dump(config, encoding="utf-8")})


def usage(location: str, manifest: Manifest) -> str:
    return f"llm = litgpt.LLM.load({location!r})"


FORMAT = Format("litgpt", HELD, claim, read, obstacles, write, export, usage)
