"""Drift on the built-in passage and on the user's text, and the source's pass shared between results."""

import math

import pytest
import torch
import transformers
from support.faults import Run, config, mapping
from support.models import SMOLLM2, hf_logits, save_tiny
from support.routes import convert, index_of, real_folder
from support.training import save_adapter, save_base
from torch.nn.functional import cross_entropy, kl_div

from ckptflow import InputError, VerificationError
from ckptflow.plan.view import transpose
from ckptflow.records.settings import Target
from ckptflow.stages.verify import verify
from ckptflow.verification import full
from ckptflow.verification.sample import PASSAGE


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("source"))


def divergence(before, after):
    before, after = (logits.double().log_softmax(-1) for logits in (before, after))
    return float(kl_div(after, before, log_target=True, reduction="batchmean"))


def test_a_real_models_drift_is_measured_on_the_passage_as_its_tokenizer_encodes_it(roomy_path):
    record = convert(f"hf://{SMOLLM2}", "gguf", roomy_path / "out", dtype="q8_0").verification
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_folder(SMOLLM2))
    assert PASSAGE.startswith(tokenizer.decode(record.drift.tokens)) and record.drift.sample == "passage"
    assert 0.0007 < record.drift.kl < 0.003  # on random tokens it is 0.19
    assert "converted rightly. Quality lost to rounding: KL 0.00" in record.verdict


def test_without_a_tokenizer_the_verdict_says_that_the_figure_predicts_nothing(tmp_path):
    record = convert(
        save_tiny(tmp_path / "bare", tokenizer=False), "hf", tmp_path / "out", dtype="float16"
    ).verification
    assert "predicts nothing" in record.verdict and (record.drift.sample, record.drift.perplexity) == ("random", None)


def test_a_text_longer_than_the_context_gives_transformers_figures_window_by_window(source, tmp_path):
    (text := tmp_path / "text.txt").write_text(f"\ufeff{PASSAGE}\r\n{PASSAGE[:100]}", newline="")
    result = convert(source, "hf", tmp_path / "out", dtype="bfloat16", text=text)
    drift = result.verification.drift
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(source).encode(f"{PASSAGE}\n{PASSAGE[:100]}")
    assert (drift.tokens, drift.count, drift.sample) == (ids, len(ids), "text") and len(ids) > 400
    windows = torch.tensor(ids).split(200)
    logits = [[hf_logits(folder, window) for window in windows] for folder in (source, result.folder)]
    assert drift.kl == pytest.approx(divergence(*map(torch.cat, logits)), rel=2e-3)
    following = torch.cat([window[1:] for window in windows])
    losses = [cross_entropy(torch.cat([each[:-1] for each in side]), following) for side in logits]
    assert [drift.source_perplexity, drift.perplexity] == pytest.approx(list(map(math.exp, losses)), rel=1e-5)


@pytest.mark.parametrize(
    ("content", "tokenizer", "message"), [("", True, "no text|empty"), ("Hi.", False, "no tokenizer")]
)
def test_a_text_that_cannot_be_measured_is_bad_input(tmp_path, content, tokenizer, message):
    (text := tmp_path / "text.txt").write_text(content)
    with pytest.raises(InputError, match=message):
        convert(save_tiny(tmp_path / "source", tokenizer=tokenizer), "hf", tmp_path / "out", text=text)


def test_an_adapters_own_effect_is_set_beside_what_rounding_cost(tmp_path):
    base = save_base(tmp_path / "base", dtype=torch.bfloat16)
    save_adapter(base, tmp_path / "adapter")
    exact = convert(tmp_path / "adapter", "hf", tmp_path / "exact", base=base, dtype="float32").folder
    record = convert(tmp_path / "adapter", "hf", tmp_path / "out", base=base).verification
    expected = divergence(*(hf_logits(folder, record.drift.tokens) for folder in (exact, base)))
    assert record.drift.adapter_kl == pytest.approx(expected, rel=1e-3) and "adapter's own effect" in record.verdict


def verified(source, folder, dtype, cache, plant=Run.convert):
    plant(run := Run(lambda: index_of(source), Target("gguf", dtype), folder))
    return verify(run.index, run.plan, run.folder, "full", cache=cache)


def test_a_second_dtype_gets_the_same_record_without_the_sources_pass(source, tmp_path, monkeypatch):
    alone = verified(source, tmp_path / "alone", "q8_0", None)
    (cache := tmp_path / "cache").write_bytes(b"left by a crash")
    verified(source, tmp_path / "first", "float16", cache)
    monkeypatch.delattr(full, "compare_functions")
    assert verified(source, tmp_path / "second", "q8_0", cache) == alone


@pytest.mark.parametrize(
    "plant",
    [
        mapping(lambda tensors, spec: {"1.out.weight": transpose(tensors["1.out.weight"])}),
        config(lambda spec: {"norms.eps": 1e-3}),
    ],
)
def test_a_shared_pass_vouches_for_no_other_mapping_or_config(source, tmp_path, plant):
    verified(source, tmp_path / "first", "float16", tmp_path / "cache")
    with pytest.raises(VerificationError, match="logits differ"):
        verified(source, tmp_path / "second", "q8_0", tmp_path / "cache", plant)


def test_a_shared_pass_is_not_used_once_the_source_has_changed(tmp_path):
    verified(save_tiny(tmp_path / "source"), tmp_path / "first", "float16", tmp_path / "cache")
    changed = save_tiny(tmp_path / "source", seed=1)
    assert verified(changed, tmp_path / "second", "float16", tmp_path / "cache").drift.kl < 1e-5
