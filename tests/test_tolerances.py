import math

import pytest
import torch

from lit_jit.tolerances import distance


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64])
def test_distance_is_a_share_of_the_expected_norm(dtype):
    actual, expected = torch.tensor([[3, 5], [3, 4]], dtype=dtype)
    assert distance(actual, expected) == pytest.approx(0.2)
    assert distance(actual, expected, size=2.0) == pytest.approx(0.5)


def test_distance_at_the_edges():
    zeros = torch.zeros(2)
    assert distance(zeros, zeros) == 0
    assert distance(zeros + 1e-9, zeros) > 1
    assert distance(torch.tensor([1j]), torch.tensor([-1j])) == 2
    assert distance(torch.full((9,), 6e4).half(), torch.full((9,), -6e4).half()) == pytest.approx(2)
    for odd in (math.nan, math.inf):
        assert distance(zeros + odd, zeros + 1) == math.inf
        assert distance(zeros + odd, zeros + odd) == math.inf
