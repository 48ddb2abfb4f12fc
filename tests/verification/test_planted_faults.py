"""Each fault, on every route where it can occur, must fail the check that is meant for it, and say where."""

import re
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pytest
from msgspec.structs import replace
from support.faults import Run, config, logits, mapping, with_tensors
from support.models import edit_json, save_tiny
from support.routes import convert, index_of, rope, unrecorded
from support.tokenizers import write_byte_bpe

from ckptflow import VerificationError
from ckptflow.containers.dtypes import DTYPES
from ckptflow.plan.ops import RopePairs
from ckptflow.plan.view import View, scale, stack, take_rows, transpose
from ckptflow.plan.walk import span
from ckptflow.records.settings import Target
from ckptflow.stages.remap import remap
from ckptflow.stages.save import save
from ckptflow.stages.verify import verify
from ckptflow.verification.sample import default_sample

# name: model_type, its settings, and the formats that hold it
MODELS = {
    "llama": ("llama", {}, ("hf", "litgpt", "meta", "lit-llama", "gguf")),
    "gpt2": ("gpt2", {}, ("hf", "llmc", "gguf")),
    "gptj": ("gptj", {}, ("gptj", "codegen")),
    "qwen2": ("qwen2", {}, ("hf", "litgpt", "gguf")),
    "scaled": ("llama", rope("llama3", 5e5) | {"max_position_embeddings": 131072}, ("hf", "litgpt", "meta", "gguf")),
}
FAMILIES = ("llama", "gpt2", "gptj")
TWINS = {
    "plain": lambda folder: None,
    "other tokenizer": lambda folder: write_byte_bpe(folder, 301, seed=1),
    "one stop": lambda folder: edit_json(folder / "generation_config.json", eos_token_id=300),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The index of a model in a format, or that of its twin with other tokenizer files."""

    @cache
    def index(model, format, twin="plain"):
        model_type, fields, _ = MODELS[model]
        folder = save_tiny(tmp_path_factory.mktemp("source") / "original", model_type, **fields)
        edit_json(folder / "generation_config.json", eos_token_id=[300, 299])
        TWINS[twin](folder)
        result = convert(folder, format, folder.with_name(format), verify="none").folder
        return index_of(result, **unrecorded(format, index_of(folder).model))

    return index


@mapping
def swap_q_and_k(tensors, spec):
    query, key = tensors["1.q.weight"], tensors["1.k.weight"]
    rows, rest = key.shape[0], query.shape[0] - key.shape[0]
    swapped = stack([key, take_rows(query, span(rows, rest))])
    return {"1.q.weight": swapped, "1.k.weight": take_rows(query, span(0, rows))}


def unpaired(view, head_dim):
    return RopePairs("", head_dim).backward(view)[0]


@mapping
def omit_permutation(tensors, spec):
    return {name: unpaired(tensors[name], spec.attention.head_dim) for name in ("1.q.weight", "1.k.weight")}


@mapping
def permute_k_by_other_heads(tensors, spec):
    return {
        "1.k.weight": unpaired(
            RopePairs("", 2 * spec.attention.head_dim).forward(tensors["1.k.weight"]), spec.attention.head_dim
        )
    }


@mapping
def swap_gate_and_up(tensors, spec):
    return {"1.gate.weight": tensors["1.up.weight"], "1.up.weight": tensors["1.gate.weight"]}


@mapping
def omit_transpose(tensors, spec):
    return {"1.out.weight": transpose(tensors["1.out.weight"])}


@mapping
def swap_layers(tensors, spec):
    return {f"{1 - int(name[0])}{name[1:]}": view for name, view in tensors.items() if name[0].isdigit()}


@mapping
def drop_bias(tensors, spec):
    name = "1.down.bias" if "1.down.bias" in tensors else "1.v.bias"
    return {name: View(tensors[name].shape)}


def drop_norm(run):
    norm = run.index.model.tensors["final_norm.weight"]
    ones = View(norm.shape, constant=(1.0,) * norm.shape[0])
    run.convert(change=lambda tensors: [replace(t, view=ones) if t.view == norm else t for t in tensors])


def halved_heads(spec):
    heads, kv_heads, size = spec.attention.heads // 2, spec.attention.kv_heads // 2, spec.attention.head_dim * 2
    sizes = {"attention.heads": heads, "attention.kv_heads": kv_heads, "attention.head_dim": size}
    return sizes | {"attention.scale": size**-0.5} | ({} if spec.architecture == "gptj" else {"rope.dim": size})


def set_unread_value(changed):
    def plant(run):
        run.convert()
        spec = run.index.model.spec
        written = index_of(run.folder, **unrecorded(run.target.format, run.index.model)).model
        stored = written.stored[written.tensors["embedding.weight"].pieces[0].tensor]
        row = max(set(range(301)) - set(default_sample(run.index.tokenizer, spec.vocab, spec.context).tokens))
        size = DTYPES[stored.dtype].size
        with Path(stored.path).open("r+b") as file:
            file.seek(place := stored.offset + (row * spec.width + 5) * size)
            bits = changed(int.from_bytes(file.read(size), "little"), size)
            file.seek(place)
            file.write(bits.to_bytes(size, "little"))

    return plant


def lose_tensor(run):
    run.plan = remap(run.index, run.target)
    save(run.index, with_tensors(run.plan, lambda tensors: tensors[:3] + tensors[4:]), run.folder)


def twins_files(twin):
    return lambda run: run.convert(run.source(twin))


def reader(canonical, changed):
    def plant(run):
        model = run.index.model
        name = model.tensors[canonical].pieces[0].tensor
        run.misread(stored=model.stored | {name: changed(model.stored[name])})
        run.convert()

    return plant


class Fault(NamedTuple):
    plant: Callable[[Run], None]
    message: str
    models: tuple[str, ...] = FAMILIES
    fixed_by: tuple[str, ...] = ()  # targets that cannot state the wrong value, and refuse it


ONE_VALUE = r"FAILED: .*stored values differ from the planned ones in \S*(wte|emb)\S* \(1 of [\d,]+\)$"
FAULTS = {
    "Q and K swapped": Fault(swap_q_and_k, logits("layer 1")),
    "permutation omitted": Fault(omit_permutation, logits("layer 1"), ("llama",)),
    "K permuted by other heads": Fault(permute_k_by_other_heads, logits("layer 1"), ("llama",)),
    "gate and up swapped": Fault(swap_gate_and_up, logits("layer 1"), ("llama",)),
    "square matrix not transposed": Fault(omit_transpose, logits("layer 1")),
    "layers swapped": Fault(swap_layers, logits("layer 0")),
    "bias dropped": Fault(drop_bias, logits("layer 1"), ("qwen2", "gpt2", "gptj")),
    "norm dropped": Fault(drop_norm, logits("the final norm")),
    "eps": Fault(
        config(lambda spec: {"norms.eps": spec.norms.eps / 10}), "eps is .*; logits differ", fixed_by=("llmc",)
    ),
    "RoPE base": Fault(
        config(lambda spec: {"rope.theta": 5e4}), "RoPE frequencies differ.*logits differ", ("llama",), ("lit-llama",)
    ),
    "RoPE factor": Fault(
        config(lambda spec: {"rope.scaling": replace(spec.rope.scaling, factor=32.0)}, "meta"),
        "RoPE frequencies differ.*logits differ",
        ("scaled",),
        ("meta",),
    ),
    "RoPE scaling lost": Fault(
        config(lambda spec: {"rope.scaling": None}, "meta"), "RoPE frequencies differ.*logits differ", ("scaled",)
    ),
    "activation": Fault(
        config(lambda spec: {"mlp.activation": "gelu"}),
        "activation is gelu, but the source has",
        fixed_by=("litgpt", "meta", "lit-llama", "gguf", "llmc"),
    ),
    "heads": Fault(config(halved_heads, "lit-llama"), "heads is [34], but the source has|logits differ"),
    "last bit": Fault(set_unread_value(lambda bits, size: bits ^ 1), ONE_VALUE),
    "NaN": Fault(set_unread_value(lambda bits, size: 256**size - 1), ONE_VALUE),
    "tensor missing": Fault(lose_tensor, r"missing: \S+|model\.bin: expected [\d,]+ bytes"),
    "other tokenizer": Fault(twins_files("other tokenizer"), "FAILED: .*(vocabulary|tokenizer)"),
    "stop id lost": Fault(twins_files("one stop"), "FAILED: .*stop.*299"),
    "wrong stride": Fault(reader("1.out.weight", lambda t: replace(t, strides=t.strides[::-1])), logits("layer 1")),
    "wrong offset": Fault(
        reader("1.up.weight", lambda t: replace(t, offset=t.offset + 4, member=None)), logits("layer 1")
    ),
}


def routes(fault):
    for model in fault.models:
        for source, target in product(MODELS[model][2], repeat=2):
            if target not in fault.fixed_by:
                yield model, source, target


@pytest.mark.parametrize("half", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_caught_on_every_route(sources, roomy_path, name, half):
    """Each half takes every route once, and the two together take it in both dtypes."""
    fault, outcomes = FAULTS[name], {}
    for number, (model, source, target) in enumerate(routes(fault), start=half + list(FAULTS).index(name)):
        route, dtype = f"{model} from {source} to {target}", ("float32", "bfloat16")[number % 2]
        run = Run(partial(sources, model, source), Target(target, dtype), roomy_path / route)
        fault.plant(run)
        outcomes[route] = run.verdict()
    wrong = {
        route: text for route, text in outcomes.items() if "FAILED" not in text or not re.search(fault.message, text)
    }
    assert outcomes and not wrong


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_one_early_matrix_off_by_a_thousandth_is_not_taken_for_noise(sources, tmp_path, model):
    run = Run(partial(sources, model, "hf"), Target("gguf"), tmp_path / "out")
    mapping(lambda tensors, spec: {"0.up.weight": scale(tensors["0.up.weight"], 1.001)})(run)
    with pytest.raises(VerificationError, match=logits("layer 0")):
        verify(run.index, run.plan, run.folder, "full")


@pytest.mark.parametrize("target", MODELS["llama"][2])
def test_the_storage_check_alone_sees_a_changed_bit_and_admits_to_missing_a_wrong_mapping(sources, tmp_path, target):
    changed, mismapped = (Run(partial(sources, "llama", "hf"), Target(target), tmp_path / name) for name in "ab")
    FAULTS["last bit"].plant(changed)
    with pytest.raises(VerificationError, match=ONE_VALUE):
        verify(changed.index, changed.plan, changed.folder, "tensors")
    swap_q_and_k(mismapped)
    assert (
        "mapping, config and tokenizer were not checked"
        in verify(mismapped.index, mismapped.plan, mismapped.folder, "tensors").verdict
    )


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "transformer.wte.weight",
            lambda view: stack([take_rows(view, span(0, 300)), take_rows(view, span(0, 20))]),
            "not the source's: embed_tokens.weight",
        ),
        (
            "lm_head.weight",
            lambda view: stack([take_rows(view, span(0, 301)), take_rows(view, span(0, 19))]),
            "neither zero nor",
        ),
    ],
    ids=["a row that the sample never reads", "padding that is not zero"],
)
def test_rows_that_no_logit_shows_are_checked(sources, tmp_path, name, change, message):
    run = Run(partial(sources, "llama", "hf"), Target("lit-llama"), tmp_path / "out")
    run.convert(
        change=lambda tensors: [
            replace(t, view=change(replace(t.view, mean_of_first=0))) if t.name == name else t for t in tensors
        ]
    )
    with pytest.raises(VerificationError, match=message):
        verify(run.index, run.plan, run.folder, "full")


@pytest.mark.parametrize("name", ["LICENSE", "tokenizer_config.json"])
def test_every_file_that_the_plan_carries_must_arrive(tmp_path, name):
    (save_tiny(tmp_path / "source") / "LICENSE").write_text("Keep this notice.")
    run = Run(partial(index_of, tmp_path / "source"), Target("hf"), tmp_path / "out")
    run.plan = remap(run.index, run.target)
    save(run.index, replace(run.plan, files={n: f for n, f in run.plan.files.items() if n != name}), run.folder)
    assert re.search(f"FAILED: .*({name}|token)", run.verdict())
