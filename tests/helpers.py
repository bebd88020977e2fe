"""Shared by all tests."""

import lightning as L
import torch

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


def trainer(**options):
    defaults = {"accelerator": "cpu", "max_epochs": 1, "logger": False, "enable_checkpointing": False}
    return L.Trainer(**QUIET | defaults | options)


def assert_same_state(actual, expected, tolerance=1e-4):
    actual, expected = (x if isinstance(x, dict) else x.state_dict() for x in (actual, expected))
    assert list(actual) == list(expected)
    torch.testing.assert_close(dict(actual), dict(expected), atol=tolerance, rtol=tolerance)
