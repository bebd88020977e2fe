import lightning as L
import pytest
import torch

from lit_jit import JitConfig, JitTransform
from lit_jit.kernels import matmul
from lit_jit.train import products
from tests.helpers import assert_same_state
from tests.train.jobs import job, weights


class Counts(L.Callback):
    """oneDNN's products in backward passes."""

    def __init__(self, monkeypatch, is_faster):
        self.calls = 0
        self.in_backward = 0
        by_onednn = matmul._by_onednn

        def counted(*operands):
            self.calls += 1
            return by_onednn(*operands)

        monkeypatch.setattr(matmul, "_by_onednn", counted)
        monkeypatch.setattr(matmul, "_LEAST_WORK", 1)
        monkeypatch.setattr(matmul, "_OF_THE_PROCESS", {})
        monkeypatch.setattr(matmul, "_is_faster", lambda other, usual: False)
        monkeypatch.setattr(products, "is_onednn_far_faster", lambda: is_faster)

    def on_before_backward(self, *args):
        self.calls = 0

    def on_after_backward(self, *args):
        self.in_backward += self.calls


class Fails(L.Callback):
    def on_before_optimizer_step(self, trainer, *args):
        if trainer.global_step == 3:
            raise ZeroDivisionError


def test_a_resume_multiplies_as_its_run_did(tmp_path, monkeypatch):
    options = {"resume": True, "saving": {"every_n_steps": 2}, "max_steps": 5, "max_epochs": -1}
    job(tmp_path / "whole", whole := Counts(monkeypatch, True), **options)
    with pytest.raises(ZeroDivisionError):
        job(tmp_path / "parts", Fails(), **options)
    whole.calls = 0
    torch.ones(8, 8) @ torch.ones(8, 8)
    assert whole.in_backward and not whole.calls
    job(tmp_path / "parts", resumed := Counts(monkeypatch, False), **options)
    job(tmp_path / "plain", plain := Counts(monkeypatch, False), **options)
    assert resumed.in_backward and not plain.in_backward
    assert_same_state(weights(tmp_path / "parts"), weights(tmp_path / "whole"), 0)
    assert_same_state(weights(tmp_path / "plain"), weights(tmp_path / "whole"), 1e-3)


def test_a_tuned_run_decides_for_itself(tmp_path, monkeypatch):
    transform = JitTransform(JitConfig(use_torch=False), tune=True)
    job(tmp_path, transform, counts := Counts(monkeypatch, True), max_steps=2, max_epochs=-1)
    assert transform.report.steps == 2 and not counts.in_backward
