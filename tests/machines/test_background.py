"""Verification's imports start early, but only on cores that the conversion leaves idle."""

import sys
from types import SimpleNamespace

import pytest
from support.models import GOLDEN

import ckptflow
from ckptflow.stages import convert
from ckptflow.system import background


def on_two_cores(monkeypatch, cores_used):
    """Each reading of the clock is a second later."""
    clock = SimpleNamespace(now=0)

    def monotonic():
        clock.now += 1
        return clock.now

    fake = SimpleNamespace(monotonic=monotonic, process_time=lambda: clock.now * cores_used)
    monkeypatch.setattr(background, "time", fake)
    monkeypatch.setattr(background, "usable_threads", lambda: 2)


@pytest.mark.parametrize(("cores_used", "runs"), [(0.3, 1), (1.9, 0)])
def test_the_work_runs_once_and_only_if_a_core_is_idle(monkeypatch, cores_used, runs):
    on_two_cores(monkeypatch, cores_used)
    started, interval = [], sys.getswitchinterval()
    early = background.HeadStart(lambda: started.append(True))
    for _ in range(5):
        early.start_if_idle()
        early.wait()
    assert len(started) == runs and sys.getswitchinterval() == pytest.approx(interval, rel=0.01)


@pytest.mark.parametrize(("level", "attempts"), [("full", 1), ("none", 0)])
def test_a_conversion_imports_early_only_to_verify_and_outlives_a_failure(tmp_path, monkeypatch, level, attempts):
    on_two_cores(monkeypatch, 0)
    tried = []

    def fail():
        tried.append(True)
        raise ImportError

    monkeypatch.setattr(convert, "HeadStart", lambda work: background.HeadStart(fail))
    result = ckptflow.convert(GOLDEN / "llama/hf", "hf", tmp_path / "out", verify=level)
    assert len(tried) == attempts and result.manifest.verification == level
