"""The LightningModule for fine-tuning a transformers language model."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from transformers.utils import ModelOutput
from typing_extensions import override

from lit_jit import formats
from lit_jit.data.batch import Batch, is_packed
from lit_jit.data.encoding.vocabulary import TokenizerOrName
from lit_jit.data.layouts.base import Metric
from lit_jit.data.needs import ModelNeeds
from lit_jit.data.prepare.prepared import prepared_data_of
from lit_jit.kernels.matmul import fast_products
from lit_jit.lightning_internals import attached_trainer, callbacks_of, settle_resumed_loop
from lit_jit.lm.attention.kernels import alternatives_to, check_kernel_name
from lit_jit.lm.attention.probe import check_origin
from lit_jit.lm.errors import ModelError
from lit_jit.lm.generation.answering import generating
from lit_jit.lm.generation.decode import Sampling
from lit_jit.lm.holder import ModelHolder
from lit_jit.lm.internals import max_length, rotary_thresholds
from lit_jit.lm.lora import LoRA
from lit_jit.lm.loss.averaging import StepAverage, total_norm
from lit_jit.lm.loss.reference import without_reference
from lit_jit.lm.objectives import CrossEntropy, Objective
from lit_jit.lm.passes import Passes
from lit_jit.lm.scoring import Evaluation, Scorer, ScoringSettings
from lit_jit.lm.weights import sharding
from lit_jit.lm.weights.added_tokens import embedding_rows
from lit_jit.lm.weights.load import ModelOrName
from lit_jit.lm.weights.precision import (
    check_has_adapters,
    check_updates,
)
from lit_jit.optim import OptimSpec, configure, pytorch_adam_with_flat_lr, rounds_at_random
from lit_jit.protocols import Compiles


class CausalLM(ModelHolder):
    """Trains on batches from `SFTDataModule`. Each optimizer step follows the mean over all its batches and ranks.

    Args:
        model: A name, a folder (of a model or an adapter) or a transformers model. Kept at `.model`.
        tokenizer: `None` loads the model's own, if the model is given by name.
        peft: `LoRA(...)`, to train adapters only.
        optim: A config from `lit_jit.optim`. `None` is AdamW at 1e-5.
        metrics: Functions `(prediction, answers) -> float`, as a list or by name. Means are logged as `val_<name>`.
        max_new_tokens: `None` is 32 for SQuAD and 256 otherwise.
        generate_in_fit: Whether validation during `fit` generates and scores, or only measures the loss.
        activation_checkpointing: Trade a second forward pass for memory.
        attention: `"auto"` is `"tiled"` on a CPU. On a GPU it is `"sdpa"`, or `"flex"` for rows of over 2,048 tokens.
        trust_remote_code: Run code that comes with the model.
        quantize: `"nf4"` keeps the frozen linear layers and experts in 4 bits, for QLoRA.
        dtype: `"bf16"` keeps the weights in bf16, and updates them with stochastic rounding. Adapters stay fp32.
        objective: What training minimizes. `None` is `CrossEntropy()`.
        revision: The commit, tag or branch of a model on the hub.
    """

    sampling: Sampling | None = None  # of `predict`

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
        quantize: str | None = None,
        dtype: str | None = None,
        objective: Objective | None = None,
        revision: str | None = None,
    ) -> None:
        if not isinstance(objective, Objective | None):
            raise ModelError(f"objective is {objective!r}. Give an instance of a subclass of lit_jit.Objective.")
        check_kernel_name(attention)
        scoring_settings = ScoringSettings.of(metrics, max_new_tokens)
        super().__init__(
            model,
            tokenizer,
            peft=peft,
            activation_checkpointing=activation_checkpointing,
            trust_remote_code=trust_remote_code,
            quantize=quantize,
            dtype=dtype,
            revision=revision,
        )
        self._scoring_settings = scoring_settings
        self.optim_spec = optim
        self.training_objective = CrossEntropy() if objective is None else objective
        self.last_evaluation = Evaluation()
        self.sample_answers = 0  # how many examples validation answers although no metric needs it
        self.trial_kernel: str | None = None  # the tuner's, for one batch
        self._generate_in_fit = generate_in_fit
        self._passes = Passes(attention)
        self._packing_check = self._passes.packing_check
        self.pair_reference = self._passes.reference
        self.pair_reference.join_state_dict(self)
        self._step_average = StepAverage()
        self._scorer: Scorer | None = None
        self._has_run = False

    def data_needs(self) -> ModelNeeds:
        return ModelNeeds(
            tokenizer=self.tokenizer,
            vocab_size=embedding_rows(self.model),
            max_length=max_length(self.model.config),
            thresholds=rotary_thresholds(self.model.config),
            why_not_packed=self._why_not_packed,
            takes_paths=self._packing_check.has_mixers,
            pairs=self.training_objective.takes_pairs,
        )

    @override
    def forward(self, *args: object, **kwargs: object) -> ModelOutput:
        return self.model(*args, **kwargs)

    @override
    def configure_model(self) -> None:
        super().configure_model()
        trainer = attached_trainer(self)
        compilers = [each for each in (callbacks_of(trainer) if trainer else ()) if isinstance(each, Compiles)]
        self._passes.needs_few_shapes = any(each.compiles_each_shape() for each in compilers)

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        check_has_adapters(self.model)
        return configure(self.optim_spec or pytorch_adam_with_flat_lr(), self)

    @override
    def on_fit_start(self) -> None:
        self._forget_given_experts()
        if self.trainer.ckpt_path is None and self.trainer.global_step == 0:  # a new run has its own starting model
            self.pair_reference.clear()

    @override
    def on_train_start(self) -> None:
        settle_resumed_loop(self.trainer)
        check_updates(self.model, self.trainer)
        self._passes.begin_training(self.model, self.training_objective, self.trainer)
        self._step_average = StepAverage()
        self._has_run = True

    @override
    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # Lightning drops the last step's gradients only after the forward pass, when memory is at its peak.
        if not self._step_average.has_begun:
            self.zero_grad()
        if isinstance(batch, dict) and "sources" in batch:  # a subclass may have batches of its own
            self._passes.check(self.model, batch, self.trainer)

    @override
    def training_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        self._packing_check.check_batch(self.model, batch)
        # Seeded by the batch's place in the run, dropout is the same after a resume.
        torch.manual_seed(batch["seed"])
        kernel = self._kernel(batch)
        self._passes.latest = (batch, kernel)
        tree = self._passes.tree(self.model, batch, kernel)
        loss = self._passes.loss(self.model, self.training_objective, batch, tree, kernel, self.training)
        return self._step_average.add(loss, batch["scale"], attached_trainer(self))

    @override
    def backward(self, loss: Tensor, *args: object, **kwargs: object) -> None:
        with self._passes.as_in_forward(self.model):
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
        if rounds_at_random(optimizer):  # alike on all ranks, or their copies of the weights would drift apart
            torch.manual_seed(trainer.global_step)

    @override
    def on_validation_epoch_start(self) -> None:
        self._forget_given_experts()
        is_in_fit = self.trainer.state.fn == "fit"
        generates = not (is_in_fit and (self.trainer.sanity_checking or not self._generate_in_fit))
        self._scorer = self._new_scorer(generates)

    @override
    def validation_step(self, batch: Batch, batch_idx: int = 0) -> None:
        self._packing_check.check_batch(self.model, batch)
        scorer = self._scorer = self._scorer or self._new_scorer(generates=True)
        # A recording pass is eager. A module's first pass is never one, so that a run that only scores compiles too.
        recording_kernel = scorer.recording_kernel(batch) if self._has_run else None
        kernel = recording_kernel or self._kernel(batch)
        tree = self._passes.tree(self.model, batch, kernel)
        if tree and recording_kernel:  # generation goes on from this pass
            tree.recorded = []
        with generating(kernel) if recording_kernel else nullcontext(), fast_products(self.device):
            loss = self._passes.loss(self.model, self.training_objective, batch, tree, kernel, self.training)
        self._has_run = True
        with fast_products(self.device):
            scorer.add_batch(batch, loss, tree)

    @override
    def on_validation_epoch_end(self) -> None:
        scorer = self._scorer or self._new_scorer(generates=False)
        self._scorer = None
        with self.trainer.precision_plugin.val_step_context(), fast_products(self.device):
            self.last_evaluation = scorer.finish(self.trainer.world_size)
        sharding.reshard(self.model)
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
        with fast_products(self.device):
            answers = self._new_scorer(generates=True).predict(batch["records"], self.sampling)
        sharding.reshard(self.model)
        return [{"id": answer.record["id"], "prediction": answer.text} for answer in answers]

    @override
    def on_save_checkpoint(self, checkpoint: dict) -> None:
        checkpoint[formats.VERSION_KEY] = formats.CHECKPOINT.version
        super().on_save_checkpoint(checkpoint)
        if self.pair_reference:  # beside the weights, which any model must be able to load
            checkpoint |= self.pair_reference.state()
            checkpoint["state_dict"] = without_reference(checkpoint["state_dict"])

    @override
    def on_load_checkpoint(self, checkpoint: dict) -> None:
        formats.CHECKPOINT.upgrade(checkpoint, "This checkpoint", ModelError)
        is_untrained = not self.pair_reference
        self.pair_reference.clear()
        super().on_load_checkpoint(checkpoint)
        self.pair_reference.load(checkpoint)
        trainer = attached_trainer(self)
        data = prepared_data_of(trainer) if trainer and trainer.state.fn == "fit" else None
        if data and is_untrained and formats.WHOLE_MODEL_KEY not in checkpoint:
            self.pair_reference.renew_if_lacking(data, self.model)

    def other_kernels(self, batch: Batch) -> tuple[str, ...]:
        """See `lit_jit.protocols.HasKernels`."""
        if not is_packed(batch):
            return ()
        kernels = self._passes.kernels
        others = alternatives_to(kernels.setting, self.device, batch["ends"].shape[1])
        return tuple(kernel for kernel in others if kernel not in kernels.failed)

    def rehearse_attention(self, batch: Batch) -> list[Tensor]:
        """See `lit_jit.protocols.HasKernels`."""
        return self._passes.rehearse(batch, self._kernel(batch))

    def _why_not_packed(self, longest: int) -> str | None:
        return self._packing_check.why_not_packed(self.model, longest, is_ready=not self.weight_types.is_pending)

    def _kernel(self, batch: Batch) -> str:
        return self._passes.kernels.choose(batch, self.trial_kernel, attached_trainer(self))

    def _new_scorer(self, generates: bool) -> Scorer:
        return Scorer(
            model=self.model,
            tokenizer=self.tokenizer,
            data=prepared_data_of(self.trainer),
            packing_check=self._packing_check,
            settings=self._scoring_settings,
            generates=generates,
            samples=self.sample_answers,
            avoids_fused_kernels="sdpa" in self._passes.kernels.failed,
        )
