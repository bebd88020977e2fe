"""Each stand-in for one of torch's kernels gives torch's results, and leaves torch as it was."""

import random
import threading
from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lit_jit.kernels import masks, matmul, pooling, rows
from lit_jit.kernels.matmul import FastMatmul, fast_products

ALWAYS = {"mm nn 8 8 8": True}  # every other kind goes the way of the nearest


@pytest.fixture
def onednn(monkeypatch):
    """Sends all products that it can to oneDNN, however small, and counts them."""
    calls = []
    real = matmul._by_onednn
    monkeypatch.setattr(matmul, "_LEAST_WORK", 1)
    monkeypatch.setattr(matmul, "_by_onednn", lambda *args: calls.append(threading.get_ident()) or real(*args))
    kernels = FastMatmul(dict(ALWAYS))
    kernels.may_measure = False
    kernels.calls = calls
    yield kernels
    kernels.remove()


def laid_out(rng, *shape, dtype=torch.float32):
    """With any strides: plain, transposed, with gaps, or repeated."""
    way = rng.choice(["plain", "transposed", "gaps", "repeated"])
    if way == "transposed" and len(shape) > 1:
        return torch.randn(*shape[:-2], shape[-1], shape[-2]).to(dtype).mT
    if way == "gaps" and shape:
        return torch.randn(*shape[:-1], 2 * shape[-1] + 1).to(dtype)[..., 1::2]
    if way == "repeated" and shape:
        return torch.randn(1, *shape[1:]).to(dtype).expand(shape)
    return torch.randn(shape).to(dtype)


def with_derivatives(function, inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    first = torch.autograd.grad(output.sin().sum().real, leaves, create_graph=True)
    second = torch.autograd.grad(sum(gradient.cos().sum().real for gradient in first), leaves, allow_unused=True)
    return output, output.stride(), first, second


@pytest.mark.parametrize("seed", range(8))
def test_products_and_their_two_derivatives_are_torchs(seed, onednn):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(25):
        m, k, n = (rng.choice([0, 1, 2, 5, 17, 17, 33]) for _ in range(3))
        dtype = rng.choice([torch.float32] * 5 + [torch.float64, torch.bfloat16, torch.complex64])
        scaled = partial(torch.addmm, alpha=rng.choice([1, 0.5]), beta=rng.choice([1, 0, 2]))
        function, shapes = rng.choice(
            [
                (torch.mm, [(m, k), (k, n)]),
                (torch.matmul, [(2, m, k), (k, n)]),
                (F.linear, [(3, m, k), (n, k), (n,)]),
                (scaled, [rng.choice([(), (1,), (n,), (m, 1), (m, n)]), (m, k), (k, n)]),
            ]
        )
        inputs = [laid_out(rng, *shape, dtype=dtype).requires_grad_(False) for shape in shapes]
        expected = with_derivatives(function, inputs)
        with onednn.active():
            actual = with_derivatives(function, inputs)
        tolerance = 1e-2 if dtype == torch.float32 else 0
        torch.testing.assert_close(actual[0], expected[0], atol=tolerance / 100, rtol=0)
        torch.testing.assert_close(actual[1:], expected[1:], atol=tolerance, rtol=tolerance / 10)
    assert len(onednn.calls) > 10


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("seed", range(4))
def test_out_is_filled_resized_and_returned(seed, onednn):
    rng = random.Random(seed)
    for function, shapes in [(torch.mm, [(6, 9), (9, 7)]), (torch.addmm, [(7,), (6, 9), (9, 7)])]:
        inputs = [laid_out(rng, *shape) for shape in shapes]
        for out in (torch.empty(6, 7), torch.empty(7, 6).T, torch.empty(6, 14)[:, ::2], torch.empty(0), torch.empty(3)):
            with onednn.active():
                assert function(*inputs, out=out) is out
            torch.testing.assert_close(out, function(*inputs))
    assert len(onednn.calls) == 6


def test_values_that_are_not_finite_and_errors_are_torchs(onednn):
    left = torch.tensor([[1.0, float("inf")], [float("nan"), 0.0], [2.0, 3.0]])
    right = torch.tensor([[1.0, 0.0, -1.0], [2.0, 0.0, -1.0]])
    expected = left @ right
    with onednn.active():
        torch.testing.assert_close(left @ right, expected, equal_nan=True)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            left @ left
        with pytest.raises(RuntimeError, match="dtype"):
            left @ right.double()
        with pytest.raises(RuntimeError, match="must be a matrix"):
            torch.mm(left[0], right)
    assert len(onednn.calls) == 1


def test_other_threads_keep_torchs_kernel_while_it_comes_and_goes(onednn):
    matrix = torch.randn(64, 64)
    expected = matrix @ matrix
    results = []
    done = threading.Event()

    def multiply():
        while not done.is_set() or not results:
            results.append(torch.equal(matrix @ matrix, expected))

    other = threading.Thread(target=multiply)
    other.start()
    for _ in range(30):
        with onednn.active():
            matrix @ matrix
        onednn.remove()
    done.set()
    other.join()
    assert all(results)
    assert onednn.calls == [threading.get_ident()] * 30


def test_torchs_table_is_as_it_was_also_after_nesting_and_errors(onednn):
    def table():
        return [torch._C._dispatch_dump(f"aten::{name}") for name in ("mm", "mm.out", "addmm", "addmm.out")]

    before = table()
    with pytest.raises(KeyError), onednn.active(), fast_products(torch.device("cpu")):
        assert table() != before
        raise KeyError
    torch.ones(4, 4) @ torch.ones(4, 4)
    onednn.remove()
    assert table() == before
    assert not onednn.calls


def test_two_users_of_one_operator_may_leave_in_any_order(onednn):
    before = torch._C._dispatch_dump("aten::mm")
    first = FastMatmul({})
    with first.active(), onednn.active():
        first.remove()
        assert torch.ones(4, 4).mm(torch.ones(4, 4)).sum() == 64
    assert torch.ones(4, 4).mm(torch.ones(4, 4)).sum() == 64
    onednn.remove()
    assert len(onednn.calls) == 1
    assert torch._C._dispatch_dump("aten::mm") == before


@pytest.mark.parametrize(("delay", "error", "is_chosen"), [(0.5, 0, True), (0.95, 0, False), (0.5, 0.01, False)])
def test_onednn_is_chosen_where_it_is_clearly_faster_and_right(delay, error, is_chosen, monkeypatch):
    now = [0.0]
    real = matmul._by_onednn

    def tick():
        now[0] += 0.001
        return now[0]

    def other(*args):
        now[0] += 0.001 * (delay - 1)
        return real(*args) * (1 + error)

    monkeypatch.setattr(matmul, "clock", tick)
    monkeypatch.setattr(matmul, "_by_onednn", other)
    kernels = FastMatmul({})
    left, right = torch.randn(128, 256), torch.randn(64, 256).T
    with kernels.active():
        product = left @ right
        left[:4] @ right  # too small to ask
    kernels.remove()
    assert kernels.choices == {"mm nt 8 9 7": is_chosen}
    torch.testing.assert_close(product, left @ right, atol=1e-3, rtol=0)


def test_a_kind_that_was_not_timed_goes_the_way_of_the_nearest(onednn):
    onednn.choices.clear()
    onednn.choices.update({"mm nn 3 3 3": False, "mm nn 9 9 9": True})
    with onednn.active():
        torch.ones(8, 8) @ torch.ones(8, 8)
        assert not onednn.calls
        torch.ones(100, 100) @ torch.ones(100, 100)
    assert len(onednn.calls) == 1
    assert len(onednn.choices) == 2


@pytest.fixture
def fast_masks():
    kernels = masks.fast_masks()
    with kernels.active():
        yield
    kernels.remove()


@pytest.mark.parametrize("seed", range(12))
def test_dropout_has_its_rate_scale_and_gradient_in_any_layout(seed, fast_masks):
    rng = random.Random(seed)
    rate = rng.choice([0.01, 0.1, 0.5, 0.9])
    dtype = rng.choice([torch.float32, torch.float64, torch.bfloat16])
    values = laid_out(rng, 20, 50, 101, dtype=dtype).requires_grad_()
    torch.manual_seed(seed)
    output = F.dropout(values, rate)
    after = torch.get_rng_state()
    (gradient,) = torch.autograd.grad(output.sum(), values)
    assert (gradient == 0).float().mean() == pytest.approx(rate, abs=4 * (rate * (1 - rate) / values.numel()) ** 0.5)
    assert gradient.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-2)
    torch.testing.assert_close(output, values * gradient)
    torch.manual_seed(seed)
    masks.new_seed()
    assert torch.equal(torch.get_rng_state(), after)  # it drew one seed, and no mask
    torch.manual_seed(seed)
    assert torch.equal(F.dropout(values, rate), output)


def test_a_checkpoints_repeat_finds_the_same_mask(fast_masks):
    values = torch.ones(200, 200, requires_grad=True)
    output = checkpoint(lambda x: F.dropout(x, 0.5) * x, values, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(output.sum(), values)[0], 2 * output)


def test_other_draws_stay_torchs():
    def draws():
        torch.manual_seed(0)
        own = torch.Generator().manual_seed(1)
        large = partial(torch.empty, 200, 200)
        small = [torch.empty(size).bernoulli_(0.3) for size in (0, 99)]
        with pytest.raises(RuntimeError, match="expects p to be in"):
            large().bernoulli_(1.5)
        with pytest.raises(RuntimeError, match="more than one element"):
            torch.empty(1).expand(200, 200).bernoulli_(0.5)
        return small, large().bernoulli_(0.3, generator=own), large().bernoulli_(0), large().bernoulli_(1)

    kernels = masks.fast_masks()
    with kernels.active():
        actual = draws()
    kernels.remove()
    torch.testing.assert_close(actual, draws(), atol=0, rtol=0)


def exactly_as_torchs(kernels, function, tensor):
    """Returns the names of the operators that ran."""
    expected = with_derivatives(function, [tensor])
    with kernels.active(), torch.profiler.profile() as profile:
        actual = with_derivatives(function, [tensor])
    kernels.remove()
    torch.testing.assert_close(actual[:2], expected[:2], atol=0, rtol=0, equal_nan=True)
    torch.testing.assert_close(actual[2:], expected[2:], equal_nan=True)
    return [event.name for event in profile.events()]


@pytest.mark.parametrize("seed", range(4))
def test_indexing_and_its_two_derivatives_are_torchs(seed, monkeypatch):
    monkeypatch.setattr(rows, "_LEAST_ELEMENTS", 1)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    names = []
    for _ in range(40):
        shape = rng.choice([(9,), (9, 0), (9, 3), (9, 16), (9, 16), (9, 4, 5)])
        dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16])
        table = rng.choice([laid_out(rng, *shape, dtype=dtype), torch.randn(shape).to(dtype)])
        picks = torch.randint(rng.choice([0, 0, 0, -9]), 9, rng.choice([(), (0,), (20,), (20,), (4, 6)]))
        index = rng.choice([picks, picks, picks, picks.int(), picks.t(), torch.rand(9) > 0.5, (None, picks)])
        names += exactly_as_torchs(rows.fast_rows(), lambda x, index=index: x[index], table)
    assert "aten::index_select" in names
    assert "aten::index_add_" in names


def test_indexing_keeps_torchs_errors_and_plain_assignment():
    table = torch.zeros(4, 2**14)
    kernels = rows.fast_rows()
    with kernels.active():
        with pytest.raises(IndexError, match="index 4 is out of bounds"):
            table[torch.tensor([4])]
        table[torch.tensor([1, 1])] = torch.ones(2, 2**14)
        table.index_put_([torch.tensor([2, 2])], torch.tensor(3.0), accumulate=True)
    kernels.remove()
    assert table[:, 5].tolist() == [0, 1, 6, 0]


@pytest.mark.parametrize("seed", range(4))
def test_pooling_is_torchs_with_ties_and_values_that_are_not_finite(seed, monkeypatch):
    monkeypatch.setattr(pooling, "_LEAST_ELEMENTS", 1)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    names = []
    for _ in range(20):
        shape = (*rng.choice([(), (0,), (1,), (3,), (3,)]), rng.choice([3, 8, 19]), rng.choice([5, 9]), 8)
        dtype = rng.choice([torch.float32, torch.float64, torch.bfloat16])
        images = rng.choice([laid_out(rng, *shape, dtype=dtype), torch.randn(shape).to(dtype)]).round()
        images[images > 1.5] = rng.choice([2, torch.nan, -torch.inf])
        settings = {"stride": rng.choice([None, 1, 4]), "padding": rng.choice([0, 1]), "dilation": rng.choice([1, 2])}
        pool = partial(F.max_pool2d, kernel_size=rng.choice([2, 3]), ceil_mode=rng.random() < 0.5, **settings)
        names += exactly_as_torchs(pooling.fast_pooling(), pool, images)
    assert "aten::contiguous" in names


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int64])
def test_pooling_of_integers_is_torchs(dtype):
    images = torch.randint(100, (1, 8, 192, 192), dtype=dtype)
    kernels = pooling.fast_pooling()
    with kernels.active():
        pooled = F.max_pool2d(images, 2)
    kernels.remove()
    assert torch.equal(pooled, F.max_pool2d(images, 2))
