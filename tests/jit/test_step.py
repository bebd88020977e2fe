"""module_selector="@step"."""

import copy
import gc
import random
import weakref

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F

from lit_jit import JitConfig, JitTransform
from tests.helpers import QUIET, assert_same_state, trainer
from tests.jit.test_verify import wrong_gradient
from tests.jit.zoo import CHEAP, VECTORS, ZOO, Task, cheap, fit, fit_zoo, loader, own_warnings, stack

BACKENDS = [{"torch_kwargs": CHEAP}, {"use_thunder": True}]


def step(options=None, **more):
    return JitTransform(JitConfig("@step", **(options or BACKENDS[0]), **{"on_error": "raise"} | more))


class Busy(Task):
    """Does all that people do in a step, beside computing a loss."""

    def __init__(self):
        super().__init__(stack())
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=8)
        self.ranking = torchmetrics.AUROC("multiclass", num_classes=8)  # keeps a list that grows
        self.outputs = []

    def training_step(self, x, batch_idx):
        logits = self.model(x)
        loss = F.cross_entropy(logits, x.argmax(1))
        self.log("plain", loss, on_epoch=True)
        loss += min(1.0, self.global_step / 8) * logits.square().mean() / (1 + self.current_epoch)
        if batch_idx % 3 == 0:
            loss = loss + batch_idx * 0.01 * logits.mean()
        for name, value in {"total": loss, "index": batch_idx}.items():
            self.log(name, value)
        self.outputs.append(loss.detach())
        self.ranking.update(logits, x.argmax(1))
        self.log_dict({"batch_accuracy": self.accuracy(logits, x.argmax(1)), "step_now": float(self.global_step)})
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        return {"loss": loss, "index": batch_idx}


class Records(L.Callback):
    def __init__(self, transform=None):
        self.transform = transform
        self.rows = []
        self.graphs = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.rows.append({name: float(value) for name, value in (trainer.callback_metrics | outputs).items()})
        self.graphs.append(self.transform and self.transform.report.graphs + self.transform.report.recompiles)


@pytest.mark.filterwarnings("ignore:No positive samples")
@pytest.mark.parametrize("options", BACKENDS)
def test_bookkeeping_behaves_as_eager_and_costs_no_compile_per_step(options):
    recompiles = torch.__version__ < "2.10"  # it does so for `self.log_dict`, since a metric is called in its arguments
    transform = step(options, on_error="eager" if recompiles else "raise")
    actual, expected = Records(transform), Records()
    run = {"shapes": [VECTORS] * 8, "max_epochs": 3}
    module, eager = fit(Busy, transform, actual, **run), fit(Busy, expected, **run)
    assert_same_state(module, eager)
    torch.testing.assert_close(actual.rows, expected.rows, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(module.outputs, eager.outputs)
    torch.testing.assert_close(module.ranking.compute(), eager.ranking.compute())
    assert actual.graphs[12] == actual.graphs[-1] and transform.report.coverage == 1
    assert bool(transform.report.fallbacks) == recompiles
    assert [list(module.calls) for module in transform.report.modules] == [["training_step"]]


def test_logging_does_not_break_the_graph():
    class Logs(Task):
        def training_step(self, x, batch_idx):
            loss = 0
            for name, layer in self.model.named_children():
                x = layer(x)
                loss = loss + x.square().mean()
                self.log(f"loss_{name}", loss)
            return loss

    module, eager = fit(lambda: Logs(stack()), transform := step()), fit(lambda: Logs(stack()))
    torch.testing.assert_close(module.trainer.callback_metrics, eager.trainer.callback_metrics)
    assert (transform.report.graphs, transform.report.graph_breaks) == (1, 0)


class Manual(Task):
    def __init__(self):
        super().__init__(stack())
        self.automatic_optimization = False

    def training_step(self, x, batch_idx):
        optimizer = self.optimizers()
        loss = self.model(x).square().mean()
        self.log("loss", loss)
        self.manual_backward(loss)
        if batch_idx % 2:
            self.clip_gradients(optimizer, 0.1, "norm")
            optimizer.step()
            optimizer.zero_grad()
            self.lr_schedulers().step(self.trainer.callback_metrics["loss"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)]


@pytest.mark.parametrize("options", BACKENDS)
def test_manual_optimization(options):
    transform = step(options)
    records = Records(transform)
    module = fit(Manual, transform, records, shapes=[VECTORS] * 12)
    assert_same_state(module, fit(Manual, shapes=[VECTORS] * 12))
    assert records.graphs[2] == records.graphs[-1] and transform.report.coverage == 1


@pytest.mark.parametrize("name", ["gan", "wgan-gp"])
def test_several_optimizers(name):
    with own_warnings() as messages:
        assert_same_state(fit_zoo(name, transform := step(on_error="eager")), fit_zoo(name))
    assert transform.report.coverage > 0.9 and len(messages) == (name == "wgan-gp")


def test_gradient_by_an_activation_inside_the_step():
    class Saliency(Task):
        def training_step(self, x, batch_idx):
            hidden = (x @ self.model[0].weight).tanh()
            loss = hidden.square().mean() + hidden.sin().mean()
            (slope,) = torch.autograd.grad(loss, hidden, retain_graph=True)
            return loss + self.model(hidden * slope.sign()).square().mean()

    assert_same_state(fit(lambda: Saliency(stack()), transform := step()), fit(lambda: Saliency(stack())))
    assert transform.report.compiled_steps == 3


def test_python_and_numpy_random_numbers_are_eagers():
    class Mixup(Task):
        def training_step(self, x, batch_idx):
            share = np.random.beta(1, 1) * random.random()
            return self.model(share * x + (1 - share) * x.flip(0)).square().mean()

    def build():
        L.seed_everything(0, verbose=False)
        return Mixup(stack())

    run = {"shapes": [VECTORS] * 10}
    assert_same_state(fit(build, transform := cheap("@step"), **run), fit(build, **run))
    assert transform.report.compiled_steps == 10


@pytest.mark.parametrize("selector", ["@step", "@auto"])
def test_step_that_keeps_recompiling_leaves_the_work_to_its_modules(selector):
    class Names(Task):
        def training_step(self, x, batch_idx):
            self.history = f"{getattr(self, 'history', '')}."
            return self.model[0](self.model.forward(x)).square().mean() / len(self.history)

    def build():
        return Names(stack(1))

    run = {"shapes": [VECTORS] * 12}
    transform = cheap(selector, torch_kwargs={"backend": "eager"})
    with own_warnings() as messages:
        assert_same_state(fit(build, transform, **run), fit(build, **run))
    assert transform.report.modules[0].graphs == (4 if selector == "@auto" else 6)
    if selector == "@auto":
        assert (messages, transform.report.fallbacks, transform.report.coverage) == ([], 0, 1)
    else:
        assert "That string keeps changing" in messages[0]


def test_every_step_is_compiled():
    module, data = Task(stack()), loader([VECTORS] * 2)
    eager = copy.deepcopy(module)
    runner = trainer(callbacks=[transform := step()])
    for stage in ("validate", "test", "predict"):
        torch.testing.assert_close(getattr(runner, stage)(module, data), getattr(trainer(), stage)(eager, data))
    found = {name: entry.graphs for entry in transform.report.modules for name in entry.calls}
    assert found == {"validation_step": 1, "test_step": 1, "predict_step": 1} and transform.report.steps == 0


def test_step_that_fetches_its_own_batches():
    class Fetches(Task):
        def training_step(self, dataloader_iter):
            x, _, _ = next(dataloader_iter)
            return self.model(x).square().mean()

    run = {"shapes": [VECTORS] * 10}
    assert_same_state(fit(lambda: Fetches(stack()), transform := step(), **run), fit(lambda: Fetches(stack()), **run))
    assert transform.report.compiled_steps == transform.report.steps and transform.report.recompiles <= 1


def test_optimizer_that_calls_the_step_several_times():
    class Closure(Task):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)

    assert_same_state(fit(lambda: Closure(stack()), transform := step()), fit(lambda: Closure(stack())))
    assert transform.report.modules[0].calls["training_step"] > 3


def test_users_error_leaves_nothing_behind():
    class Fails(Task):
        def training_step(self, x, batch_idx):
            self.log("before", x.mean())
            raise KeyError("mine")

    module, runner = Fails(stack()), trainer(callbacks=[step()])
    with pytest.raises(KeyError, match="mine"):
        runner.fit(module, loader([VECTORS]))
    assert not {"training_step", "log"} & {*vars(module), *vars(runner.strategy)}
    assert not torch._C._len_torch_dispatch_stack()


@pytest.mark.parametrize("selector", ["@step", "@auto"])
def test_pytorch_lightning_namespace(selector):
    class Legacy(pytorch_lightning.LightningModule):
        configure_optimizers = Task.configure_optimizers

        def training_step(self, x, batch_idx):
            loss = self.second(self.first(x).tanh()).square().mean() / (1 + self.global_step)
            self.log("loss", loss)
            return loss

    def run(*callbacks):
        torch.manual_seed(0)
        module = Legacy()
        module.first, module.second = nn.Linear(8, 8), nn.Linear(8, 8)
        options = {"accelerator": "cpu", "max_epochs": 1, "logger": False, "enable_checkpointing": False}
        pytorch_lightning.Trainer(callbacks=list(callbacks), **options, **QUIET).fit(module, loader([VECTORS] * 4))
        return module

    assert_same_state(run(transform := cheap(selector, on_error="raise")), run())
    assert (transform.report.graphs, transform.report.graph_breaks, transform.report.compiled_steps) == (1, 0, 4)


def test_verify_checks_the_steps_graphs_and_repeats_nothing():
    module, eager = fit(Busy, transform := step(verify=True)), fit(Busy, step())
    assert_same_state(module, eager, 0)
    assert len(module.outputs) == 3 and transform.report.modules[0].verify["result"] == "matches eager"
    assert transform.report.to_dict()["verify"]["speedup"] > 0
    with pytest.raises(RuntimeError, match="training_step.*mismatch"):
        fit(stack, step({"torch_kwargs": {"backend": wrong_gradient}}, verify=True))


def test_step_overlaps_with_any_other_config():
    with pytest.raises(ValueError, match="overlap.*'@auto'"):
        fit_zoo("distillation", JitTransform([JitConfig("@step"), JitConfig("teacher")]))


@pytest.mark.parametrize("log", [True, False])
def test_totals_reach_the_logger_unless_told_not_to(log, tmp_path):
    transform = JitTransform(JitConfig(torch_kwargs={"backend": "eager"}), log=log)
    fit_zoo("flat-cnn", transform, logger=CSVLogger(tmp_path), log_every_n_steps=1)
    header = next(tmp_path.rglob("metrics.csv")).read_text().splitlines()[0]
    assert "loss" in header and ("jit/coverage" in header) == ("jit/" in header) == log


def test_inductor_takes_the_counters():
    build, shape = ZOO["vae"]
    # Older versions get this warm-up wrong, so there the step must run eagerly.
    transform = JitTransform(JitConfig("@step", on_error="eager" if torch.__version__ < "2.13" else "raise"))
    run = {"shapes": [shape] * 13}
    assert_same_state(fit(lambda: build(0.0), transform, **run), fit(lambda: build(0.0), **run))
    assert transform.report.modules[0].graphs <= 2  # before and after the warm-up of its divergence


class Flat(Task):
    """What "@auto" compiles whole."""

    def __init__(self):
        L.LightningModule.__init__(self)
        self.first = nn.Linear(8, 8)
        self.second = nn.Linear(8, 8)

    def forward(self, x):
        return self.second(self.first(x).tanh())


class Retries(Flat):
    def training_step(self, x, batch_idx):
        matrix = self(x) @ self(x).T - 3 * torch.eye(len(x))
        try:
            return torch.linalg.cholesky(matrix).square().mean()
        except RuntimeError:
            return torch.linalg.cholesky(matrix + 4 * torch.eye(len(x))).square().mean()


class UpdatesByHand(Flat):
    automatic_optimization = False

    def training_step(self, x, batch_idx):
        self.manual_backward(self(x).square().mean())
        with torch.no_grad():
            for parameter in self.parameters():
                parameter -= 0.1 * parameter.grad
                parameter.grad = None


class ReversesLater(Flat):
    def training_step(self, x, batch_idx):
        self.hidden = self.first(x)
        return self.second(self.hidden).square().mean()

    def on_before_backward(self, loss):
        self.hidden.register_hook(lambda gradient: -gradient)


class ReadsItsListByAnotherName(Flat):
    def __init__(self):
        super().__init__()
        self.losses = []
        self.history = {"loss": self.losses}

    def training_step(self, x, batch_idx):
        loss = self(x).square().mean()
        self.losses.append(loss.detach())
        return loss / len(self.history["loss"])


class ReturnsADistance(Flat):
    """The distance of a row from itself has an infinite derivative, which eager never computes."""

    def training_step(self, x, batch_idx):
        out = self(x)
        return {"loss": out.square().mean(), "spread": (out[:, None] - out).square().sum(-1).sqrt().mean()}


class AveragesThroughData(Flat):
    def training_step(self, x, batch_idx):
        self.second.bias.data = 0.5 * self.second.bias.data + 1
        self.first.weight.data.clamp_(-0.1, 0.1)
        return self(x).square().mean()


class InvertsAComplexMatrix(Flat):
    def training_step(self, x, batch_idx):
        torch._dynamo.graph_break()
        return self(x).square().mean() * self.error(torch.complex(x.T, x.T.flip(0)))

    @torch.compiler.disable
    def error(self, matrix):
        return 1 + (torch.linalg.pinv(matrix) @ matrix - torch.eye(4)).abs().sum()


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (Retries, BACKENDS[0]),
        (UpdatesByHand, BACKENDS[0]),
        (ReversesLater, BACKENDS[0]),
        (ReadsItsListByAnotherName, BACKENDS[0]),
        (InvertsAComplexMatrix, BACKENDS[0]),
        (ReturnsADistance, BACKENDS[0]),
        (ReturnsADistance, BACKENDS[1]),
        (AveragesThroughData, BACKENDS[1]),
    ],
)
def test_widening_to_the_step_changes_no_result(build, options):
    transform = JitTransform(JitConfig(**options, on_error="raise"))
    assert_same_state(fit(build, transform), fit(build), 1e-5)
    assert (transform.report.compiled_steps, transform.report.fallbacks) == (3, 0)


def test_logged_number_costs_no_compile_after_a_break():
    class Anneals(Flat):
        epsilon = 1.0

        def training_step(self, x, batch_idx):
            self.log("epsilon", self.epsilon)
            torch._dynamo.graph_break()
            loss = self(x).square().mean()
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, *args):
            self.epsilon *= 0.9

    module = fit(Anneals, transform := step(), shapes=[VECTORS] * 10)
    assert module.trainer.callback_metrics["epsilon"] == pytest.approx(0.9**9)
    assert transform.report.graphs <= 3


@pytest.mark.parametrize("build", [ReturnsADistance, lambda: Task(stack())])
def test_neither_dynamo_nor_the_callback_keeps_the_model(build):
    weight = weakref.ref(next(fit(build, transform := cheap("@auto")).parameters()))
    fit(stack, cheap())  # Lightning holds on to its last module in places
    vars(transform).pop("log"), vars(transform).pop("log_dict")  # bound to the module by Lightning
    gc.collect()
    assert weight() is None and transform.report.compiled_steps == 3
