"""The half of `CausalLM` that looks after the weights: their types, their adapters, and what a checkpoint keeps."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from types import MappingProxyType
from typing import Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from typing_extensions import override

from lit_jit import formats
from lit_jit.data.encoding.vocabulary import TokenizerOrName
from lit_jit.lightning_internals import attached_trainer
from lit_jit.lm.internals import enable_checkpointing, is_checkpointed
from lit_jit.lm.lora import LoRA, add_adapters, base_of, has_adapters, warn_if_ignored
from lit_jit.lm.weights import base_model, markers, sharding
from lit_jit.lm.weights.load import LoadOptions, ModelOrName, is_name, load_model, tokenizer_for
from lit_jit.lm.weights.multimodal import processor_files
from lit_jit.lm.weights.origin import Origin
from lit_jit.lm.weights.precision import Fp16Stay, WeightTypes, bring_scales_along, is_quantized, seen_as_fp32


class ModelHolder(LightningModule):
    """Loads a model, and keeps its weights in the form that the trainer, the adapters and a checkpoint ask for.

    `model` may be replaced until training starts: adapters wrap it, and a run of 0.3.0 needs it built as it was then.
    The class's own values below also serve objects that an earlier release pickled.
    """

    base_files: Mapping[str, bytes] = MappingProxyType({})  # that go along with the export
    tokenizer_files: Mapping[str, bytes] | None = None  # the base's, once a run has read them
    quantize: str | None = None
    chooses_markers = False  # its adapters came with no word on which tokens train
    _markers: Sequence[int] = ()  # that train beside the adapters
    _origin: Origin | None = None
    _fp16_stay: Fp16Stay | None = None

    def __init__(
        self,
        model: ModelOrName,
        tokenizer: TokenizerOrName | None,
        *,
        peft: LoRA | None,
        activation_checkpointing: bool,
        trust_remote_code: bool,
        quantize: str | None,
        dtype: str | None,
        revision: str | None,
    ) -> None:
        super().__init__()
        # Under `trainer.init_module(empty_init=True)`, the weights stay in their files until they are sharded.
        is_pending = is_name(model) and torch.get_default_device().type == "meta"
        self.weight_types = dataclasses.replace(WeightTypes.of(quantize, dtype), is_pending=is_pending).for_lora(peft)
        options = LoadOptions(trust_remote_code, revision, quantizes=quantize is not None)
        self._origin = Origin.of(model, options)
        self.quantize = quantize
        with torch.device("cpu") if is_pending else nullcontext():
            self.model = load_model(model, options, self.weight_types)
            self.tokenizer = tokenizer_for(model, tokenizer, options)
            self.base_files = processor_files(base_of(self.model))
            if activation_checkpointing:
                enable_checkpointing(self.model)
            self.prepare_weights(peft, unmaps=is_name(model))

    def prepare_weights(self, peft: LoRA | None, unmaps: bool = False) -> None:
        """Adds adapters, and sets each weight's type. Adapters that the model has already are trained further."""
        types = self.weight_types.for_lora(peft)
        if is_quantized(self.model):
            types = dataclasses.replace(types, frozen_bf16=True)
        self.weight_types = types
        if peft is not None:
            self.chooses_markers = getattr(peft, "train_tokens", None) is None
        if peft is not None and has_adapters(self.model):
            warn_if_ignored(peft, self.model)
        elif peft is not None:
            with seen_as_fp32(self.model) if types.is_pending and not types.frozen_bf16 else nullcontext():
                self.model = add_adapters(self.model, peft, self.tokenizer, self._is_of_0_3_0())
            if self._origin:
                self._origin.peft = peft
        if has_adapters(self.model):
            from lit_jit.lm.weights.wrappers import mend_wrappers  # it imports PEFT

            mend_wrappers(self.model)
        if not types.is_pending:
            types.apply(self.model, unmaps)
        self.strict_loading = not has_adapters(self.model)
        self.model.train()

    def train_markers(self, tokens: Sequence[int]) -> None:
        """See `lit_jit.lm.weights.markers`."""
        if not tokens or not has_adapters(self.model):
            return
        self._markers = sorted({*self._markers, *tokens})
        if not set(tokens) <= set(markers.trained_tokens(self.model)):
            self._leave_fp16()
            self.model = markers.with_trained_tokens(self.model, list(tokens))
            self.prepare_weights(None)
            self._fit_to_fp16()

    def match_checkpoint(self, checkpoint: dict) -> None:
        """A run goes on with the class, the adapters, the tokens and the quantized layers that it began with."""
        self.train_markers(checkpoint.get(formats.MARKERS_KEY, ()))
        origin = self._origin
        if formats.WHOLE_MODEL_KEY in checkpoint or not origin or not origin.differs_from_0_3_0(self.model):
            return
        checkpoints_activations = is_checkpointed(self.model)
        self._leave_fp16()
        self.model = origin.as_in_0_3_0(self.model, self.weight_types, list(checkpoint.get("state_dict", ())))
        self.base_files = processor_files(base_of(self.model))
        if checkpoints_activations:
            enable_checkpointing(self.model)
        self.prepare_weights(origin.peft, unmaps=origin.name is not None)
        self._fit_to_fp16()

    def trains_in_bf16(self) -> bool:
        """See `lit_jit.protocols.HasWeightTypes`."""
        return self.weight_types.trains_bf16 and not has_adapters(self.model)

    @override
    def configure_model(self) -> None:
        types = self.weight_types
        if self.device_mesh is not None and not sharding.is_sharded(self.model):
            sharding.shard(self.model, self.device_mesh, types, computes_bf16=self.trainer.precision == "bf16-mixed")
        elif types.is_pending:
            types.apply(self.model, unmaps=True)
        self.weight_types = dataclasses.replace(types, is_pending=False)
        self._fit_to_fp16()

    @override
    def teardown(self, stage: str) -> None:
        self._leave_fp16()

    @override
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        bring_scales_along(self.model)
        return self

    @override
    def on_save_checkpoint(self, checkpoint: dict) -> None:
        if not self._is_of_0_3_0():
            checkpoint[formats.WHOLE_MODEL_KEY] = True
        if self._markers:
            checkpoint[formats.MARKERS_KEY] = list(self._markers)
        if has_adapters(self.model):
            checkpoint["state_dict"] = base_model.without_frozen(checkpoint["state_dict"], self)

    @override
    def on_load_checkpoint(self, checkpoint: dict) -> None:
        self.match_checkpoint(checkpoint)
        if has_adapters(self.model) and "state_dict" in checkpoint:
            base_model.freeze_unsaved_tokens(checkpoint["state_dict"], self)
            base_model.check_fits(checkpoint["state_dict"], self)

    def _is_of_0_3_0(self) -> bool:
        return self._origin is None or self._origin.is_of_0_3_0  # a pickle of that release has none

    def _forget_given_experts(self) -> None:
        if self._origin:
            self._origin.experts = {}

    def _fit_to_fp16(self) -> None:
        trainer = attached_trainer(self)
        if trainer and trainer.precision == "16-mixed":
            self._fp16_stay = self._fp16_stay or Fp16Stay(self.model)

    def _leave_fp16(self) -> None:
        if self._fp16_stay:
            self._fp16_stay.end()
        self._fp16_stay = None
