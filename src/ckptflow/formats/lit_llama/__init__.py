"""lit-llama: one torch file and no config. Its code fixes everything but the sizes."""

import math
import re

from ckptflow.architectures.llama import LLAMA
from ckptflow.bindings import Binding, Key, Require
from ckptflow.bindings.fitting import fit
from ckptflow.containers.registry import read_state_dict
from ckptflow.containers.sniff import container_of
from ckptflow.containers.state_dict import by_bare_name
from ckptflow.errors import InputError
from ckptflow.formats.base import (
    EVEN_HEADS,
    Claim,
    Format,
    assumed,
    canonical_tensors,
    family_of,
    only_file,
    spec_of,
    wants_override,
)
from ckptflow.formats.lit_llama.tokenizer import export
from ckptflow.formats.stating import obstacles_to, other_family, read_whole_spec
from ckptflow.plan.index import Index, Model
from ckptflow.plan.layout import Layout, Row
from ckptflow.plan.ops import PadRows, PadWithMean, RepeatHeads, RopePairs, Scale, Stack, Transpose, round_up
from ckptflow.plan.output import Plan, Planned, WeightFile
from ckptflow.plan.precision import with_dtypes
from ckptflow.records.checkpoint import Checkpoint, Listing
from ckptflow.records.manifest import Manifest
from ckptflow.records.settings import Overrides, Target
from ckptflow.spec import Settings, Spec
from ckptflow.spec.names import ATTENTION_NORM, DOWN, EMBEDDING, FINAL_NORM, GATE, HEAD, MLP_NORM, OUT, UP, K, Q, V
from ckptflow.values.leftovers import refuse_derived_weights

FILE = "lit-llama.pth"
EPS, CONTEXT, VOCAB = 1e-5, 2048, 32000
SIZES = {4096: (32, 32), 5120: (40, 40), 6656: (60, 52), 8192: (80, 64)}  # its tools: width -> layers, heads


def mlp_width(width: int) -> int:
    return round_up(8 * width // 3, 256)


def _mlp_fits(settings: Settings) -> str | None:
    if (found := settings["mlp.width"]) > (widest := mlp_width(settings["width"])):
        return f"intermediate_size is {found}, wider than the {widest} that the format fixes"
    return None


def _own_heads(settings: Settings) -> str | None:
    heads, size = settings["attention.heads"], SIZES.get(settings["width"])
    return (
        f"num_attention_heads is {heads}, but the format fixes it at {size[1]}" if size and heads != size[1] else None
    )


FIXED = LLAMA.start | {"norms.eps": EPS, "mlp.width": lambda settings: mlp_width(settings["width"])}
# The arguments of its `LLaMAConfig`, then what the table makes up for by repeating, padding and scaling.
SIZES_GIVEN = Binding(
    "lit-llama",
    Key("block_size", "context"),
    Key("vocab_size", "vocab"),
    Key("n_layer", "layers"),
    Key("n_head", "attention.heads"),
    Key("n_embd", "width"),
    Key("repeated heads", "attention.kv_heads"),
    Key("padded MLP", "mlp.width"),
    Key("folded eps", "norms.eps"),
    EVEN_HEADS,
    Require("mlp", _mlp_fits),
    Require("heads", _own_heads),
)


def layout(spec: Spec, scale: float = 1.0, *, is_tied: bool = False) -> Layout:
    """Scaling all that adds to the hidden state by s makes the fixed eps act as eps / s².

    A padding row of the head can be sampled. As the mean of the real rows, it never takes more than an even share.
    """
    vocab, mlp, size = round_up(spec.vocab, 64), mlp_width(spec.width), spec.attention.head_dim
    keys, values = (RepeatHeads(part, size, spec.attention.heads // spec.attention.kv_heads) for part in (K, V))
    rows = [
        Row("transformer.wte.weight", (PadWithMean if is_tied else PadRows)(Scale(EMBEDDING, scale), vocab)),
        Row("transformer.h.{i}.rms_1.scale", ATTENTION_NORM),
        Row("transformer.h.{i}.attn.c_attn.weight", Stack(RopePairs(Q, size), RopePairs(keys, size), values)),
        Row("transformer.h.{i}.attn.c_proj.weight", Scale(OUT, scale)),
        Row("transformer.h.{i}.rms_2.scale", MLP_NORM),
        Row("transformer.h.{i}.mlp.c_fc1.weight", PadRows(GATE, mlp)),
        Row("transformer.h.{i}.mlp.c_fc2.weight", PadRows(UP, mlp)),
        Row("transformer.h.{i}.mlp.c_proj.weight", Transpose(PadRows(Transpose(Scale(DOWN, scale)), mlp))),
        Row("transformer.ln_f.scale", FINAL_NORM),
        Row("lm_head.weight", PadWithMean(HEAD, vocab)),
    ]
    return Layout(spec, rows)


def claim(listing: Listing, named: str | None) -> Claim | None:
    name = named or FILE
    if name == FILE and name in listing.names:
        return Claim([name], tokenizer_above=True)
    if named and container_of(path := listing.fetch(named)).startswith("torch"):
        return Claim([named], tokenizer_above=True) if any(".rms_1." in key for key in read_state_dict(path)) else None
    return None


def read(checkpoint: Checkpoint, overrides: Overrides) -> Model:
    path = only_file(checkpoint)
    refuse_derived_weights(stored := read_state_dict(path))
    names = by_bare_name(path, stored)
    embedding = stored.get(names.get("wte.weight", ""))
    if not embedding or len(embedding.shape) != 2 or not all(embedding.shape):
        raise InputError(f"{path}: the tensor transformer.wte.weight is missing or is not a matrix")
    vocab, width = embedding.shape
    if not (heads := overrides.heads or SIZES.get(width, (0, 0))[1]):
        raise wants_override(path, f"the number of heads, and {width} is not the width of a lit-llama size", "heads")
    layers = len({match[1] for name in names if (match := re.match(r"h\.(\d+)\.", name))}) or 1
    sizes = {"vocab_size": vocab, "n_layer": layers, "n_head": heads, "n_embd": width}
    spec = read_whole_spec(path, SIZES_GIVEN, sizes | {"block_size": overrides.context or CONTEXT}, FIXED)
    tensors = canonical_tensors(path, layout(spec), stored)
    notes = [] if overrides.context else [assumed("context", CONTEXT, "lit-llama's default of")]
    return Model("lit-llama", spec, dict(stored), tensors, description=family_of(spec), may_be_tied=True, notes=notes)


def obstacles(spec: Spec) -> list[str]:
    return other_family(spec, LLAMA.family) or obstacles_to(spec, SIZES_GIVEN, FIXED)


def write(index: Index, target: Target) -> Plan:
    spec = spec_of(index)
    fitted, eps = fit(spec, SIZES_GIVEN, FIXED), spec.norms.eps

    def scaled_by(scale: float) -> list[Planned]:
        views = layout(fitted.held, scale, is_tied=spec.tied).pack(fitted.tensors(index.model.tensors))
        return with_dtypes(index.model, views, target, FORMAT.dtypes)

    notes, scale = [], math.sqrt(EPS / eps)
    if math.isclose(scale, 1, rel_tol=1e-7):  # GGUF keeps eps in float32
        scale = 1.0
    unscaled = scaled_by(1.0)
    adding = (tensor for tensor in unscaled if tensor.name.endswith(("wte.weight", "c_proj.weight")))
    rounds_eps = scale != 1 and any(tensor.dtype != "float32" for tensor in adding)
    if rounds_eps:
        scale = 2.0 ** round(math.log2(scale))  # any other factor would round 16-bit weights a second time
        notes.append(f"eps {eps:g} becomes {EPS / scale**2:g} in 16 bits; float32 holds it exactly")
    if (spec.layers, spec.attention.heads) != SIZES.get(spec.width) or round_up(spec.vocab, 64) != VOCAB:
        notes.append("this is none of lit-llama's four sizes, so its scripts need a LLaMAConfig built by hand")
    if padding := -spec.vocab % 64:
        notes.append(f"{padding} rows pad the vocabulary; each gives the mean logit, so sampling rarely picks one")
    if spec.context != CONTEXT:
        notes.append(f"lit-llama does not record the context; pass block_size={spec.context}")
    tensors = unscaled if scale == 1 else scaled_by(scale)
    return Plan(target, [WeightFile(FILE, "torch-zip", tensors)], {}, notes, scale, rounds_eps)


def usage(location: str, manifest: Manifest) -> str:
    sizes = "block_size={context}, vocab_size={vocab}, n_layer={layers}, n_head={heads}, n_embd={width}"
    load = f"model.load_state_dict(torch.load({f'{location}/{FILE}'!r}))"
    return f"model = LLaMA(LLaMAConfig({sizes.format_map(manifest.model)})); {load}"


FORMAT = Format("lit-llama", ("llama", "mistral"), claim, read, obstacles, write, export, usage)
