"""A batch's way through the model: its attention kernel, its loss, and what must hold again in the backward pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info
from torch import Tensor
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from lit_jit.data.batch import Batch
from lit_jit.data.prepared import prepared_data_of
from lit_jit.lightning_internals import datamodule_of
from lit_jit.lm import sharding
from lit_jit.lm.answering import generating
from lit_jit.lm.attention.choice import PLAIN, default_kernel
from lit_jit.lm.attention.function import rehearse, tree_attention_on
from lit_jit.lm.attention.kernels import Kernels, backends_for, tree_for
from lit_jit.lm.attention.tree import Tree
from lit_jit.lm.dropout import Rate, at_zero, dropout_rates
from lit_jit.lm.errors import ModelError
from lit_jit.lm.forward import batch_loss
from lit_jit.lm.head import Head
from lit_jit.lm.loss import Loss
from lit_jit.lm.objectives import Objective
from lit_jit.lm.packing_check import PackingCheck
from lit_jit.lm.quantize import traceable_dora
from lit_jit.lm.reference import Reference


class Passes:
    """Each method takes the model, since adding adapters replaces it."""

    def __init__(self, attention: str) -> None:
        self.kernels = Kernels(attention)
        self.packing_check = PackingCheck()
        self.reference = Reference()
        self.latest: tuple[Batch, str] | None = None  # of training, with its kernel
        self._head = Head()
        self._dropout_off: list[Rate] = []

    def begin_training(self, model: PreTrainedModel, objective: Objective, trainer: Trainer) -> None:
        self._dropout_off = dropout_rates(model) if objective.takes_pairs else []
        if objective.takes_pairs and self.reference.is_wanted and not self.reference:
            self._compute_reference(model, trainer)

    def check(self, model: PreTrainedModel, batch: Batch, trainer: Trainer) -> None:
        self.packing_check.check_batch(model, batch)
        with trainer.precision_plugin.train_step_context():
            self.kernels.check(model, batch, self.packing_check.support.windows, trainer)

    def tree(self, model: PreTrainedModel, batch: Batch, kernel: str) -> Tree | None:
        return tree_for(model, batch, kernel, self.packing_check.support.windows) if "ends" in batch else None

    def loss(
        self, model: PreTrainedModel, objective: Objective, batch: Batch, tree: Tree | None, kernel: str, training: bool
    ) -> Loss:
        if objective.takes_pairs != ("pair_keys" in batch):
            has = "needs" if objective.takes_pairs else "cannot take"
            raise ModelError(
                f"{type(objective).__name__} {has} preference pairs. Pass the datamodule itself, not its loader, and "
                "use objective=lit_jit.DPO() for data with prompt, chosen and rejected."
            )
        with backends_for(batch, kernel), traceable_dora(model), at_zero(self._dropout_off):
            return batch_loss(model, objective, batch, tree, self._head, training, self.reference)

    @contextmanager
    def as_in_forward(self, model: PreTrainedModel) -> Iterator[None]:
        """Checkpointed blocks run again in the backward pass."""
        with ExitStack() as stack:
            if self.latest:
                batch, kernel = self.latest
                stack.enter_context(backends_for(batch, kernel))
                stack.enter_context(traceable_dora(model))
                stack.enter_context(at_zero(self._dropout_off))
                if "ends" in batch:
                    stack.enter_context(tree_attention_on(model))
            yield

    def rehearse(self, model: PreTrainedModel, batch: Batch, kernel: str) -> list[Tensor]:
        windows = self.packing_check.support.windows
        tree = tree_for(model, batch, kernel, windows)
        with backends_for(batch, kernel):
            return [result for window in sorted(windows) for result in rehearse(tree, window)]

    def _compute_reference(self, model: PreTrainedModel, trainer: Trainer) -> None:
        data = prepared_data_of(trainer)
        if data is None:
            raise ModelError(
                "Preference training goes through all pairs before its first step. "
                "Pass the SFTDataModule itself, not its loader."
            )
        batch_size = getattr(datamodule_of(trainer), "micro_batch_size", None)
        batches = data.each_example_once(
            batch_size, model.device.type == "cpu", trainer.global_rank, trainer.world_size
        )
        is_shown = trainer.is_global_zero and trainer.progress_bar_callback is not None
        rank_zero_info("Computing the starting model's log-probabilities of all pairs.")
        shown = tqdm(batches, unit=" batches", delay=1, leave=False, disable=None if is_shown else True)
        self.reference.compute(shown, partial(self._run_eagerly, model, trainer), trainer.world_size)
        sharding.reshard(model)

    def _run_eagerly(self, model: PreTrainedModel, trainer: Trainer, objective: Objective, batch: Batch) -> Loss:
        """One pass without gradients would not repay a compile of its own."""
        batch = trainer.strategy.batch_to_device(batch)
        self.check(model, batch, trainer)
        kernel = PLAIN if "sdpa" in self.kernels.failed else default_kernel(model.device)
        with generating(kernel), trainer.precision_plugin.val_step_context():
            return self.loss(model, objective, batch, self.tree(model, batch, kernel), kernel, training=False)
