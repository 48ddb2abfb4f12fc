"""A fault in each architecture's own transforms and settings.

Each is planted in the plan, so the file holds just what was planned and only the format's reading can show it.
"""

import re
from functools import cache, partial

import pytest
from msgspec.structs import replace
from support.architectures import rows
from support.faults import Run, logits
from support.models import save_tiny
from support.routes import edit_yaml, index_of

import ckptflow
from ckptflow.containers.stored import as_matrix
from ckptflow.plan.view import alternate, reshape, scale, stack, take_rows, whole
from ckptflow.plan.walk import span
from ckptflow.records.settings import Target
from ckptflow.stages.remap import remap
from ckptflow.stages.save import save

ROWS = rows()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    @cache
    def folder(name):
        return save_tiny(tmp_path_factory.mktemp("source") / "model", ROWS[name].model_type, **ROWS[name].settings)

    return folder


def tensor(name, change):
    def plant(run):
        run.convert(change=lambda tensors: [replace(t, view=change(t.view)) if t.name == name else t for t in tensors])

    return plant


def copied(name):
    """The source's tensor as it is stored, with its transform forgotten."""
    return tensor(name, lambda view: whole(view.pieces[0].tensor, view.shape))


def rearranged(name, join):
    def change(view):
        matrix = reshape(view, as_matrix(view.shape)) if len(view.shape) == 3 else view
        half = matrix.shape[0] // 2
        halves = [take_rows(matrix, span(0, half)), take_rows(matrix, span(half, matrix.shape[0] - half))]
        return reshape(join(halves), view.shape)

    return tensor(name, change)


halves_swapped = partial(rearranged, join=lambda halves: stack(halves[::-1]))
halves_interleaved = partial(rearranged, join=alternate)


def swapped(first, second):
    def change(tensors):
        views, other = {t.name: t.view for t in tensors}, {first: second, second: first}
        return [replace(t, view=views[other.get(t.name, t.name)]) for t in tensors]

    return lambda run: run.convert(change=change)


def header(changes, architecture=None, copies=None):
    """A key set to None is left out, so that llama.cpp's default holds. `copies` are further tensors' originals."""

    def plant(run):
        (file,) = (plan := remap(run.index, run.target)).weights
        old = file.metadata["general.architecture"]
        new, tensors = architecture or old, {t.name: t for t in file.tensors}
        keys = {re.sub(rf"^{old}\.", f"{new}.", name): value for name, value in file.metadata.items()}
        keys |= {f"{new}.{name}": value for name, value in changes.items()} | {"general.architecture": new}
        added = [replace(tensors[original], name=name) for name, original in (copies or {}).items()]
        file = replace(file, metadata={k: v for k, v in keys.items() if v is not None}, tensors=file.tensors + added)
        run.plan = replace(plan, weights=[file])
        save(run.index, run.plan, run.folder)

    return plant


def key(name, value):
    return header({name: value})


def lit_config(**fields):
    def plant(run):
        run.convert()
        edit_yaml(run.folder / "model_config.yaml", **fields)

    return plant


def layer(number):
    return logits(f"layer {number}")


def experts(number):
    return rf"layer {number} .*weights are not the source's: layers.{number}\S*experts"


def gate_for_up(number, kind="weight"):
    return swapped(f"blk.{number}.ffn_gate_exps.{kind}", f"blk.{number}.ffn_up_exps.{kind}")


ROPE, WINDOWS = "RoPE frequencies differ", "sliding windows by layer"
GGUF = [
    ("mixtral", "w1 for w3", gate_for_up(1), experts(1)),
    ("mixtral", "Q not paired", copied("blk.1.attn_q.weight"), layer(1)),
    ("qwen3_moe", "experts out of order", halves_swapped("blk.1.ffn_down_exps.weight"), experts(1)),
    ("qwen3_moe", "experts used", key("expert_used_count", 2), "num_experts_per_tok is 2"),
    ("qwen3_vl_moe", "gate for up", gate_for_up(0), experts(0)),
    ("qwen2_moe", "shared gate", tensor("blk.1.ffn_gate_inp_shexp.weight", partial(scale, factor=-1)), layer(1)),
    ("qwen3_next", "decay left a logarithm", copied("blk.1.ssm_a"), layer(1)),
    ("qwen3_next", "Q, K and V mixed", halves_swapped("blk.1.attn_qkv.weight"), layer(1)),
    ("qwen3_next", "+1 omitted", copied("blk.2.attn_k_norm.weight"), layer(2)),
    ("qwen3_5", "value heads in the rows", copied("blk.1.attn_qkv.weight"), layer(1)),
    ("qwen3_5", "value heads in the columns", copied("blk.1.ssm_out.weight"), layer(1)),
    ("qwen3_5", "value heads in a bias", copied("blk.1.ssm_dt.bias"), layer(1)),
    ("qwen3_5", "sections", key("rope.dimension_sections", [6, 0, 0, 0]), "would not turn pair 1"),
    ("qwen3_5_moe", "alpha for beta", swapped("blk.0.ssm_alpha.weight", "blk.0.ssm_beta.weight"), layer(0)),
    ("gemma2", "+1 omitted", copied("blk.1.post_ffw_norm.weight"), layer(1)),
    ("gemma2", "cap lost", key("attn_logit_softcapping", None), "attn_logit_softcapping is 50"),
    ("gemma2, scale folded", "not folded", copied("blk.1.attn_q.weight"), layer(1)),
    ("gemma4", "whole heads turned", tensor("rope_freqs.weight", lambda v: replace(v, constant=(1.0,) * 12)), ROPE),
    ("gemma4", "layer scalar", tensor("blk.1.layer_output_scale.weight", partial(scale, factor=2)), layer(1)),
    ("gemma4", "shares the wrong K", key("attention.sliding_window_pattern", [1, 0, 1, 1, 0]), "another kind of layer"),
    ("gemma4, experts", "llama.cpp's own cap", key("final_logit_softcapping", None), "softcapping is 30"),
    ("gemma4, experts", "expert scales", halves_swapped("blk.1.ffn_down_exps.scale"), layer(1)),
    ("gpt_oss", "odd rows for even", gate_for_up(1), experts(1)),
    ("gpt_oss", "odd biases for even", gate_for_up(1, "bias"), experts(1)),
    ("gpt_oss", "sinks", halves_swapped("blk.1.attn_sinks.weight"), layer(1)),
    ("phi3", "up before gate", halves_swapped("blk.1.ffn_up.weight"), layer(1)),
    ("phi3, longrope", "tables", swapped("rope_factors_long.weight", "rope_factors_short.weight"), "for long inputs"),
    ("phi3, longrope", "gain lost", key("rope.scaling.attn_factor", None), ROPE),
    ("ministral3", "temperature lost", key("attention.temperature_scale", None), layer(0)),
    ("ministral3", "multiplier lost", key("rope.scaling.yarn_log_multiplier", None), ROPE),
    ("smollm3", "K not paired", copied("blk.1.attn_k.weight"), layer(1)),
    ("deepseek_v3", "latent keys", halves_swapped("blk.1.attn_k_b.weight"), layer(1)),
    ("deepseek_v3", "multiplier not a tenth", key("rope.scaling.yarn_log_multiplier", 0.7), layer(0)),
    ("deepseek_v3", "softmax", key("expert_gating_func", None), "not the sigmoid"),
    ("deepseek_v3", "groups lost", key("expert_group_count", None), "n_group is 1"),
    ("glm4", "norms", swapped("blk.1.post_attention_norm.weight", "blk.1.ffn_norm.weight"), layer(1)),
    ("glm4", "whole heads turned", key("rope.dimension_count", None), ROPE),
    ("glm4_moe", "router bias", halves_swapped("blk.1.exp_probs_b.bias"), layer(1)),
    ("llama4", "gate for up", gate_for_up(1), experts(1)),
    ("llama4", "K paired again", halves_interleaved("blk.1.attn_k.weight"), layer(1)),
    ("olmo3", "window", key("attention.sliding_window", 10), WINDOWS),
    ("cohere2", "logit scale", key("logit_scale", 1 / 0.3), "logit_scale is 3.3"),
    ("cohere2", "period lost", key("attention.sliding_window_pattern", None), WINDOWS),
    ("lfm2", "kernels", halves_swapped("blk.1.shortconv.conv.weight"), layer(1)),
]
_BLOCK = "transformer.h.1"
LITGPT = [
    ("phi3", "up for gate", swapped(f"{_BLOCK}.mlp.fc_1.weight", f"{_BLOCK}.mlp.fc_2.weight"), layer(1)),
    ("mixtral", "experts", swapped(*(f"{_BLOCK}.mlp.experts.{n}.proj.weight" for n in (0, 4))), experts(1)),
    ("qwen3_moe", "experts used", lit_config(n_expert_per_token=2), "num_experts_per_tok is 2"),
    ("gemma2", "+1 lost with the name", lit_config(name="tiny"), "name that changes what its norms compute"),
    ("gemma2, scale folded", "scale lost", lit_config(attention_scores_scalar=None), layer(0)),
    ("gemma3", "local RoPE everywhere", lit_config(rope_indices=None), "rope_indices"),
    ("olmo2", "norms by head", lit_config(norm_qk_type="default"), "norm_qk_type"),
    ("gpt_neox", "Q, K and V head by head", copied(f"{_BLOCK}.attn.qkv.weight"), layer(1)),
]
FAULTS = {
    f"{to}: {row}: {name}": (to, row, plant, message)
    for to, faults in (("gguf", GGUF), ("litgpt", LITGPT))
    for row, name, plant, message in faults
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_caught(sources, tmp_path, name):
    to, row, plant, message = FAULTS[name]
    plant(run := Run(partial(index_of, sources(row)), Target(to), tmp_path / "out"))
    assert re.search(message, verdict := run.verdict()) and "FAILED" in verdict, verdict


SECTIONS = {"rope.dimension_sections": [4, 4, 4, 0], "n_deepstack_layers": 1}
UPSTREAM = {
    "ignored keys": (
        "olmo3",
        header({"rope.scaling.yarn_attn_factor": 1.2, "attention.sliding_window_pattern": [True] * 3 + [False, True]}),
    ),
    "qwen3vl": ("qwen3_vl", header(SECTIONS, "qwen3vl")),
    "qwen3vlmoe": ("qwen3_vl_moe", header(SECTIONS, "qwen3vlmoe")),
    "mistral3": ("mistral, multimodal", header({}, "mistral3")),
    "a prediction block": (
        "qwen3_5",
        header({"block_count": 5, "nextn_predict_layers": 1}, copies={"blk.4.attn_q.weight": "blk.2.attn_q.weight"}),
    ),
    "K of a sharing layer": ("gemma4", header({}, copies={"blk.3.attn_k.weight": "blk.1.attn_k.weight"})),
}


@pytest.mark.parametrize("name", UPSTREAM)
def test_what_llama_cpps_own_converter_writes_otherwise_raises_no_alarm(sources, tmp_path, name):
    row, write = UPSTREAM[name]
    write(run := Run(partial(index_of, sources(row)), Target("gguf"), tmp_path / "out"))
    record = ckptflow.verify(sources(row), run.folder / "model.gguf", threads=1)
    assert record.passed and record.function, record.verdict


def test_a_period_without_a_window_raises_no_alarm(tmp_path):
    settings = ROWS["olmo3"].settings | {"layer_types": ["full_attention"] * 5}
    source = save_tiny(tmp_path / "source", "olmo3", **settings)
    assert ckptflow.convert(source, "gguf", tmp_path / "out", threads=1).verification.function
