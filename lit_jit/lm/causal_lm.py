"""The LightningModule for fine-tuning a transformers language model."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from transformers.utils import ModelOutput
from typing_extensions import override

from lit_jit import formats
from lit_jit.data.batch import Batch
from lit_jit.data.errors import DataError
from lit_jit.data.layouts import scoring_of
from lit_jit.data.layouts.base import Metric
from lit_jit.data.needs import ModelNeeds
from lit_jit.data.sft_datamodule import prepared_data_of
from lit_jit.data.vocabulary import TokenizerOrName, Vocabulary
from lit_jit.lightning_internals import attached_trainer, settle_resumed_loop
from lit_jit.lm import adapter_state, sharding
from lit_jit.lm.added_tokens import embedding_rows
from lit_jit.lm.attention.choice import alternatives_to, check_kernel_name, choose_kernel
from lit_jit.lm.attention.function import rehearse, tree_attention_on
from lit_jit.lm.attention.tree import Tree
from lit_jit.lm.averaging import StepAverage, total_norm
from lit_jit.lm.errors import ModelError
from lit_jit.lm.evaluation import Answerer, Evaluation, Tally
from lit_jit.lm.export import stop_tokens
from lit_jit.lm.forward import batch_loss
from lit_jit.lm.limits import max_length, rotary_thresholds
from lit_jit.lm.load import ModelOrName, load_model, set_precision, tokenizer_for
from lit_jit.lm.lora import LoRA, add_adapters, has_adapters, warn_if_ignored
from lit_jit.lm.objectives import CrossEntropy, Loss, Objective
from lit_jit.lm.packing_check import PackingCheck, check_origin
from lit_jit.optim import OptimSpec, configure, pytorch_adam_with_flat_lr


class CausalLM(LightningModule):
    """Trains on batches from `SFTDataModule`. Each optimizer step follows the mean over all its completion tokens.

    Args:
        model: A name, a folder (of a model or an adapter) or a transformers model. Kept at `.model`.
        tokenizer: `None` loads the model's own, if the model is given by name.
        peft: `LoRA(...)`, to train adapters only.
        optim: A config from `lit_jit.optim`. `None` is AdamW at 1e-5.
        metrics: Functions `(prediction, answers) -> float`, as a list or by name. Means are logged as `val_<name>`.
        max_new_tokens: `None` is 32 for SQuAD and 256 otherwise.
        generate_in_fit: Whether validation during `fit` generates and scores, or only measures the loss.
        activation_checkpointing: Trade a second forward pass for memory.
        attention: `"auto"` is `"tiled"` on a CPU and `"sdpa"` elsewhere; `"flex"` needs a GPU.
        trust_remote_code: Run code that comes with the model.
    """

    def __init__(
        self,
        model: ModelOrName,
        tokenizer: TokenizerOrName | None = None,
        *,
        peft: LoRA | None = None,
        optim: OptimSpec | None = None,
        metrics: Mapping[str, Metric] | Sequence[Metric] | None = None,
        max_new_tokens: int | None = None,
        generate_in_fit: bool = True,
        activation_checkpointing: bool = False,
        attention: str = "auto",
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        check_kernel_name(attention)
        if max_new_tokens is not None and max_new_tokens < 1:
            raise ModelError(f"max_new_tokens is {max_new_tokens}. Give a number from 1 up.")
        self.model = load_model(model, trust_remote_code)
        self.tokenizer = tokenizer_for(model, tokenizer, trust_remote_code)
        self.optim_spec = optim
        self.training_objective: Objective = CrossEntropy()
        self.last_evaluation = Evaluation()
        self.sample_answers = 0  # how many examples validation answers although no metric needs it
        self.trial_kernel: str | None = None  # the tuner's, for one batch
        if not isinstance(metrics, Mapping):
            metrics = {metric.__name__: metric for metric in metrics or ()}
        self._metrics = dict(metrics)
        self._max_new_tokens = max_new_tokens
        self._generate_in_fit = generate_in_fit
        self._attention = attention
        self._packing_check = PackingCheck()
        self._step_average = StepAverage()
        self._tally = Tally()
        self._batch_is_packed = False
        if activation_checkpointing:
            self.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        self.prepare_weights(peft)

    def prepare_weights(self, peft: LoRA | None) -> None:
        """Adds adapters, and sets each weight's type. Adapters that the model has already are trained further."""
        if peft is not None and has_adapters(self.model):
            warn_if_ignored(peft, self.model)
        elif peft is not None:
            self.model = add_adapters(self.model, peft, self.tokenizer)
        set_precision(self.model, frozen_bf16=peft is not None and peft.frozen_bf16)
        self.strict_loading = not has_adapters(self.model)
        self.model.train()

    def data_needs(self) -> ModelNeeds:
        return ModelNeeds(
            tokenizer=self.tokenizer,
            vocab_size=embedding_rows(self.model),
            max_length=max_length(self.model.config),
            thresholds=rotary_thresholds(self.model.config),
            why_not_packed=self._why_not_packed,
        )

    @override
    def forward(self, *args: object, **kwargs: object) -> ModelOutput:
        return self.model(*args, **kwargs)

    @override
    def configure_model(self) -> None:
        if self.device_mesh is not None:
            sharding.shard(self.model, self.device_mesh)

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        return configure(self.optim_spec or pytorch_adam_with_flat_lr(), self)

    @override
    def on_train_start(self) -> None:
        settle_resumed_loop(self.trainer)
        if any(weight.requires_grad and weight.dtype.itemsize < 4 for weight in self.parameters()):
            rank_zero_warn(
                f"precision={self.trainer.precision!r} keeps the trained weights in 16 bits, where small updates "
                "round to nothing and are lost. Use precision='bf16-mixed', which keeps them in fp32."
            )
        self._step_average = StepAverage()

    @override
    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # Lightning drops the last step's gradients only after the forward pass, when memory is at its peak.
        if not self._step_average.has_begun:
            self.zero_grad()

    @override
    def training_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        self._packing_check.check_batch(self.model, batch)
        # Seeded by the batch's place in the run, dropout is the same after a resume.
        torch.manual_seed(batch["seed"])
        return self._step_average.add(self._objective_loss(batch), batch["scale"], attached_trainer(self))

    @override
    def backward(self, loss: Tensor, *args: object, **kwargs: object) -> None:
        # Checkpointed blocks run again here.
        with tree_attention_on(self.model) if self._batch_is_packed else nullcontext():
            super().backward(loss, *args, **kwargs)

    @override
    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """This comes after unscaling and before clipping."""
        trainer = self.trainer
        gradients = [weight.grad for weight in self.parameters() if weight.grad is not None]
        means = self._step_average.finish(gradients, trainer)
        self._step_average = StepAverage()
        for name, mean in means.items():
            self.log(f"train_{name}", mean)
        if (trainer.global_step + 1) % max(trainer.log_every_n_steps, 1) == 0:  # type: ignore[attr-defined]
            self.log("grad_norm", total_norm(gradients))
            # `prog_bar=True` would wait for the device on every step.
            trainer.progress_bar_metrics["loss"] = float(means["loss"])

    @override
    def on_validation_epoch_start(self) -> None:
        self._tally = Tally()

    @override
    def validation_step(self, batch: Batch, batch_idx: int = 0) -> None:
        self._packing_check.check_batch(self.model, batch)
        self._tally.add_batch(self._objective_loss(batch), batch["examples"])
        if self.trainer.state.fn == "fit" and (self.trainer.sanity_checking or not self._generate_in_fit):
            return
        metrics = {layout: self._metrics_for(layout) for layout in {record["layout"] for record in batch["records"]}}
        scored = [record for record in batch["records"] if metrics[record["layout"]]]
        others = [record for record in batch["records"] if not metrics[record["layout"]] and record["answers"]]
        self._tally.unanswered += others[: self.sample_answers - len(self._tally.unanswered)]
        with sharding.gathered(self.model):  # every rank takes part, even one with nothing to answer
            for record, text in zip(scored, self._answerer().answer(scored) if scored else [], strict=True):
                self._tally.add_prediction(record, text, metrics[record["layout"]])

    @override
    def on_validation_epoch_end(self) -> None:
        if self.sample_answers:
            self._answer_samples()
        self.last_evaluation = self._tally.totals(self.trainer.world_size)
        prefix = "test" if self.trainer.testing else "val"
        for name, value in self.last_evaluation.scores.items():
            # Every rank holds the total already; "max" keeps it, and keeps Lightning from warning.
            self.log(f"{prefix}_{name}", float(value), prog_bar=name != "examples", sync_dist=True, reduce_fx="max")

    on_test_epoch_start = on_validation_epoch_start
    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    @override
    def predict_step(self, batch: Batch, batch_idx: int = 0) -> list[dict[str, str]]:
        """`id` and `prediction` for each row."""
        check_origin(batch)
        records = batch["records"]
        with sharding.gathered(self.model):
            answerer = dataclasses.replace(self._answerer(), more_stops=stop_tokens(self.model.generation_config))
            texts = answerer.answer(records) if records else []
        return [{"id": record["id"], "prediction": text} for record, text in zip(records, texts, strict=True)]

    @override
    def on_save_checkpoint(self, checkpoint: dict) -> None:
        checkpoint[formats.VERSION_KEY] = formats.CHECKPOINT.version
        if has_adapters(self.model):
            checkpoint["state_dict"] = adapter_state.without_frozen(checkpoint["state_dict"], self)

    @override
    def on_load_checkpoint(self, checkpoint: dict) -> None:
        formats.CHECKPOINT.upgrade(checkpoint, "This checkpoint", ModelError)
        if has_adapters(self.model) and "state_dict" in checkpoint:
            adapter_state.freeze_unsaved_tokens(checkpoint["state_dict"], self)
            adapter_state.check_fits(checkpoint["state_dict"], self)

    def other_kernels(self, batch: Batch) -> tuple[str, ...]:
        """See `lit_jit.protocols.HasKernels`."""
        return alternatives_to(self._attention, self.device) if "ends" in batch else ()

    def rehearse_attention(self, batch: Batch) -> list[Tensor]:
        """See `lit_jit.protocols.HasKernels`."""
        tree = self._tree(batch)
        return [result for window in sorted(self._packing_check.support.windows) for result in rehearse(tree, window)]

    def _why_not_packed(self, longest: int) -> str | None:
        return self._packing_check.why_not_packed(self.model, longest)

    def _objective_loss(self, batch: Batch) -> Loss:
        self._batch_is_packed = "ends" in batch
        tree = self._tree(batch) if self._batch_is_packed else None
        return batch_loss(self.model, self.training_objective, batch, tree, self.training)

    def _tree(self, batch: Batch) -> Tree:
        kernel = self.trial_kernel or choose_kernel(self._attention, self.device, attached_trainer(self))
        tree = Tree(batch["ends"], batch["position_ids"], kernel)
        if kernel == "flex":
            tree.block_masks = {window: tree.block_mask(window) for window in self._packing_check.support.windows}
        return tree

    def _vocabulary(self) -> Vocabulary:
        prepared = prepared_data_of(self.trainer)
        if prepared:
            return prepared.vocabulary
        if self.tokenizer is None:
            raise DataError("There is no tokenizer to generate with. Give one to CausalLM, or pass the datamodule.")
        return Vocabulary(self.tokenizer)

    def _metrics_for(self, layout: str) -> dict[str, Metric]:
        built_in = scoring_of(layout).metrics
        if built_in and self._vocabulary().can_decode():
            return {**built_in, **self._metrics}
        return self._metrics

    def _answerer(self) -> Answerer:
        prepared = prepared_data_of(self.trainer)
        longest = prepared.prompt_format.longest_answer if prepared else 0
        can_share = self._packing_check.support.decodes
        return Answerer(self.model, self._vocabulary(), can_share, self._max_new_tokens, longest)

    def _answer_samples(self) -> None:
        """In one batch, and with the usual room only, since a model that does not stop would use all of it."""
        records = self._tally.unanswered
        with sharding.gathered(self.model), self.trainer.precision_plugin.val_step_context():
            if records and self._vocabulary().can_decode():
                texts = dataclasses.replace(self._answerer(), longest_answer=0).answer(records)
                for record, text in zip(records, texts, strict=True):
                    self._tally.add_prediction(record, text, {})
