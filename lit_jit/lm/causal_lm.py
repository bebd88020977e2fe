"""The LightningModule for fine-tuning a transformers language model."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from typing_extensions import override

from lit_jit import optim as optimizers
from lit_jit.data.batches import Batch
from lit_jit.data.errors import DataError
from lit_jit.data.needs import ModelNeeds
from lit_jit.data.order import settle_resumed_loop
from lit_jit.data.tokens import ANSWER_ROOM
from lit_jit.data.vocabulary import Vocabulary, load_tokenizer
from lit_jit.lm import sharding
from lit_jit.lm.attention import KERNELS, Tree, attention_set_to, rehearse
from lit_jit.lm.errors import ModelError
from lit_jit.lm.forward import summed_loss
from lit_jit.lm.generate import generate
from lit_jit.lm.load import base_name, load_model, set_precision
from lit_jit.lm.lora import LoRA, add_adapters, has_adapters
from lit_jit.lm.probe import Verdict, probe, probe_length, rotary_thresholds
from lit_jit.lm.scoring import SQUAD_METRICS, Metric, Tally, squad_prediction

_NEW_TOKENS = 256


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
        model: Any,
        tokenizer: Any = None,
        *,
        peft: LoRA | None = None,
        optim: Any = None,
        metrics: Mapping[str, Metric] | Sequence[Metric] | None = None,
        max_new_tokens: int | None = None,
        generate_in_fit: bool = True,
        activation_checkpointing: bool = False,
        attention: str = "auto",
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        if attention not in KERNELS:
            raise ModelError(f"attention is {attention!r}. Use one of {', '.join(KERNELS)}.")
        if max_new_tokens is not None and max_new_tokens < 1:
            raise ModelError(f"max_new_tokens is {max_new_tokens}. Give a number from 1 up.")
        self.model = load_model(model, trust_remote_code)
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(tokenizer, trust_remote_code)
        elif tokenizer is None and isinstance(model, str | os.PathLike):
            own = Path(model, "tokenizer_config.json").exists()
            with suppress(DataError):  # the datamodule may have one, and says so if it has not
                tokenizer = load_tokenizer(model if own else base_name(model), trust_remote_code)
        self.tokenizer, self._optim = tokenizer, optim
        self._metrics = dict(metrics) if isinstance(metrics, Mapping) else {f.__name__: f for f in metrics or ()}
        self._max_new_tokens, self._generate_in_fit, self._attention = max_new_tokens, generate_in_fit, attention
        if activation_checkpointing:
            self.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        self._adapt(peft)
        self._verdicts: dict[int, Verdict] = {}
        self._verdict = Verdict("the model has not been checked")
        self._window: tuple[Any, float, float] = (0.0, 0.0, 1.0)  # summed loss, summed weight, divisor
        self._packed = False
        self.trial_kernel: str | None = None  # the tuner's, for one batch
        self._tally = Tally()
        self._results: tuple[dict[str, float], list[dict[str, Any]]] = ({}, [])

    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    @override
    def configure_model(self) -> None:
        if self.device_mesh is not None:
            sharding.shard(self.model, self.device_mesh)

    @override
    def configure_optimizers(self) -> Any:
        return optimizers._configure(self._optim or optimizers.pytorch_adam_with_flat_lr(), self)

    @override
    def on_train_start(self) -> None:
        settle_resumed_loop(self.trainer)
        self._window = (0.0, 0.0, 1.0)

    @override
    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # Lightning drops the last step's gradients only after the forward pass, when memory is at its peak.
        if not isinstance(self._window[0], Tensor):
            self.zero_grad()

    @override
    def training_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        self._check_batch(batch)
        # Seeded by the batch's place in the run, dropout is the same after a resume.
        torch.manual_seed(batch["seed"])
        loss = self._summed_loss(batch)
        # Alone in its step, a batch knows the step's weight. Otherwise it divides by a constant near it, mended below.
        divisor = batch["scale"] if self._batches_per_step() > 1 else batch["weight"] or 1.0
        self._window = (self._window[0] + loss.detach(), self._window[1] + batch["weight"], divisor)
        return loss / divisor

    @override
    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with attention_set_to(self.model) if self._packed else nullcontext():  # checkpointed blocks run again here
            super().backward(loss, *args, **kwargs)

    @override
    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Lightning has averaged per-batch values. This comes after unscaling and before clipping."""
        (loss, weight, divisor), self._window = self._window, (0.0, 0.0, 1.0)
        totals = torch.stack([loss, torch.full_like(loss, weight)])
        loss, total = self.trainer.strategy.reduce(totals, reduce_op="sum")
        total = total.clamp(min=1e-20)
        gradients = [p.grad for p in self.parameters() if p.grad is not None]
        if (batches := self._batches_per_step()) > 1:
            local = [g.to_local() if hasattr(g, "to_local") else g for g in gradients]
            torch._foreach_mul_(local, batches * divisor / total)
        self.log("train_loss", loss / total)
        trainer: Any = self.trainer
        if (trainer.global_step + 1) % max(trainer.log_every_n_steps, 1) == 0:
            norm = torch.nn.utils.get_total_norm(gradients)
            self.log("grad_norm", norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
            trainer.progress_bar_metrics["loss"] = float(
                loss / total
            )  # prog_bar=True would wait for the device every step

    @override
    def on_validation_epoch_start(self) -> None:
        self._tally = Tally()

    @override
    def validation_step(self, batch: Batch, batch_idx: int = 0) -> None:
        self._check_batch(batch)
        tally, records = self._tally, batch["records"]
        tally.loss = tally.loss + self._summed_loss(batch).double()
        tally.weight, tally.examples = tally.weight + batch["weight"], tally.examples + batch["examples"]
        if self.trainer.state.fn == "fit" and (self.trainer.sanity_checking or not self._generate_in_fit):
            return
        squad = bool(records) and records[0]["layout"] == "squad"
        metrics = (SQUAD_METRICS if squad and self._vocabulary().can_decode() else {}) | self._metrics
        with sharding.gathered(self.model):
            for record, text in zip(records, self._answer(records) if metrics else (), strict=False):
                tally.add(record, text, metrics)

    @override
    def on_validation_epoch_end(self) -> None:
        self._results = self._tally.totals(self.trainer.world_size)
        prefix = "test" if self.trainer.testing else "val"
        for name, value in self._results[0].items():
            # Every rank holds the total already; "max" keeps it, and keeps Lightning from warning.
            self.log(f"{prefix}_{name}", float(value), prog_bar=name != "examples", sync_dist=True, reduce_fx="max")

    on_test_epoch_start, test_step, on_test_epoch_end = (
        on_validation_epoch_start,
        validation_step,
        on_validation_epoch_end,
    )

    @override
    def predict_step(self, batch: Batch, batch_idx: int = 0) -> list[dict[str, str]]:
        """`id` and `prediction` for each row."""
        _check_origin(batch)
        with sharding.gathered(self.model):
            answers = self._answer(batch["records"])
        return [
            {"id": record["id"], "prediction": text} for record, text in zip(batch["records"], answers, strict=True)
        ]

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["format_version"] = 1
        if has_adapters(self.model):
            frozen = self._frozen_keys()
            checkpoint["state_dict"] = {k: v for k, v in checkpoint["state_dict"].items() if k not in frozen}

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get("format_version", 1) > 1:
            raise ModelError("This checkpoint is from a later lit_jit. Upgrade to open it.")
        if has_adapters(self.model) and "state_dict" in checkpoint:  # loading is not strict, so check here
            expected = self.state_dict().keys() - self._frozen_keys()
            if different := sorted(expected ^ (checkpoint["state_dict"].keys() - self._frozen_keys())):
                raise ModelError(f"The checkpoint and the model differ in {different[0]}. Use the run's LoRA settings.")

    def other_kernels(self, batch: Batch) -> tuple[str, ...]:
        """For the tuner: the kernels that could train on such batches, beside the one that "auto" stands for."""
        if self._attention != "auto" or "ends" not in batch:
            return ()
        return {"cpu": ("sdpa",), "cuda": ("flex",)}.get(self.device.type, ())

    def rehearse_attention(self, batch: Batch) -> list[Tensor]:
        """For the tuner: the output and gradients of the kernel in use, with this batch's mask and seeded inputs."""
        tree = self._tree(batch)
        return [result for window in sorted(self._verdict.windows) for result in rehearse(tree, window)]

    def _frozen_keys(self) -> set[str]:
        return {name for name, p in self.named_parameters(remove_duplicate=False) if not p.requires_grad}

    def _adapt(self, peft: LoRA | None) -> None:
        """Adapters that the model has already are trained further."""
        if peft is not None and not has_adapters(self.model):
            self.model = add_adapters(self.model, peft)
        set_precision(self.model, frozen_bf16=peft is not None and peft.frozen_bf16)
        self.strict_loading = not has_adapters(self.model)
        self.model.train()

    def _data_needs(self) -> ModelNeeds:
        config = self.model.config
        limits = (getattr(config.get_text_config(), name, None) for name in ("max_position_embeddings", "max_seq_len"))
        max_length = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
        size = self.model.get_input_embeddings().weight.shape[0]
        return ModelNeeds(self.tokenizer, size, max_length, rotary_thresholds(config), self._why_not_packed)

    def _why_not_packed(self, longest: int) -> str | None:
        length = probe_length(self.model.config, longest)
        if length not in self._verdicts:
            self._verdicts[length] = probe(self.model, length)
            sharding.reshard(self.model)
        self._verdict = self._verdicts[length]
        return self._verdict.why_not

    def _check_batch(self, batch: Any) -> None:
        _check_origin(batch)
        if "ends" in batch and not self._verdicts:  # loaders that were made without this model
            self._why_not_packed(batch["ends"].shape[1])
        if "ends" in batch and (reason := self._verdict.why_not):
            raise ModelError(
                f"These rows are packed, but {reason}. Pass the datamodule itself, or set packing='padded'."
            )
        thresholds = rotary_thresholds(self.model.config)
        if any(batch["shortest"] <= threshold < batch["longest"] for threshold in thresholds):
            raise ModelError(
                "This batch crosses the model's rotary threshold. Pass the datamodule itself, not its loader."
            )

    def _kernel(self) -> str:
        on_cpu = self.device.type == "cpu"
        if self.trial_kernel:
            return self.trial_kernel
        if self._attention == "auto":
            callbacks = self._trainer.callbacks if self._trainer else []  # type: ignore[attr-defined]
            return "tiled" if on_cpu and all(getattr(c, "_runs_custom_ops", True) for c in callbacks) else "sdpa"
        if self._attention == ("flex" if on_cpu else "tiled") and (not on_cpu or torch.is_grad_enabled()):
            raise ModelError(f"attention={self._attention!r} cannot train on {self.device.type}. Use 'auto'.")
        return self._attention

    def _summed_loss(self, batch: Batch) -> Tensor:
        self._packed = "ends" in batch
        return summed_loss(self.model, batch, self._tree(batch) if self._packed else None, auxiliary=self.training)

    def _tree(self, batch: Batch) -> Tree:
        tree = Tree(batch["ends"], batch["position_ids"], self._kernel())
        if tree.kernel == "flex":
            tree.block_masks = {window: tree.block_mask(window) for window in self._verdict.windows}
        return tree

    def _batches_per_step(self) -> int:
        return self.trainer.accumulate_grad_batches * self.trainer.world_size if self._trainer else 1

    def _vocabulary(self) -> Vocabulary:
        return getattr(self.trainer.datamodule, "_vocabulary_in_use", None) or Vocabulary(self.tokenizer)  # type: ignore[attr-defined]

    def _answer(self, records: list[dict[str, Any]]) -> list[str]:
        if not records:
            return []
        vocabulary, needs, squad = self._vocabulary(), self._data_needs(), records[0]["layout"] == "squad"
        prompts = [record["prompt"] for record in records]
        budget = self._max_new_tokens or (ANSWER_ROOM if squad else _NEW_TOKENS)
        budgets = [max(min(budget, (needs.max_length or 2**31) - len(prompt)), 1) for prompt in prompts]
        stops = {vocabulary.eos, *(record["stop"] for record in records if record["stop"] is not None)}
        shares = self._verdict.decodes and not needs.thresholds
        kernel = ("tiled" if self.device.type == "cpu" else "sdpa") if shares else None
        # Left padding is not exact for every architecture, nor next to a length at which the model changes.
        pad = (
            not needs.thresholds
            and min(budgets) == budget
            and getattr(self.model, "_supports_attention_backend", False)
        )
        texts = [vocabulary.decode(ids).strip() for ids in generate(self.model, prompts, budgets, stops, kernel, pad)]
        return [squad_prediction(t, r["answers"]) for t, r in zip(texts, records, strict=True)] if squad else texts


def _check_origin(batch: Any) -> None:
    if not isinstance(batch, dict) or "sources" not in batch:
        raise ModelError("CausalLM takes its batches from SFTDataModule or SquadDataModule. Use one of those.")
