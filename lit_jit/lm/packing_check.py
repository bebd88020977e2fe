"""Tells the datamodule what a model can take, and refuses batches that were made without asking."""

from transformers import PreTrainedModel

from lit_jit.data.batch import Batch
from lit_jit.lm import sharding
from lit_jit.lm.errors import ModelError
from lit_jit.lm.limits import rotary_thresholds
from lit_jit.lm.probe import PackingSupport, probe, probe_length


class PackingCheck:
    def __init__(self) -> None:
        self.support = PackingSupport("the model has not been checked")  # for the latest data
        self._by_length: dict[int, PackingSupport] = {}

    def why_not_packed(self, model: PreTrainedModel, longest: int, is_ready: bool = True) -> str | None:
        length = probe_length(model.config, longest)
        if length not in self._by_length:
            self._by_length[length] = probe(model, length, is_ready and not sharding.is_sharded(model))
            sharding.reshard(model)
        self.support = self._by_length[length]
        return self.support.why_not

    def check_batch(self, model: PreTrainedModel, batch: Batch) -> None:
        check_origin(batch)
        if "ends" in batch:
            if not self._by_length:  # loaders that were made without this model
                self.why_not_packed(model, batch["ends"].shape[1])
            if self.support.why_not:
                raise ModelError(
                    f"These rows are packed, but {self.support.why_not}. "
                    "Pass the datamodule itself, or set packing='padded'."
                )
        for threshold in rotary_thresholds(model.config):
            if batch["shortest"] <= threshold < batch["longest"]:
                fix = "Pass the datamodule itself, not its loader."
                if "pair_keys" in batch:
                    fix = f"A pair's answers cannot end on either side of it, so set seq_length to {threshold}."
                raise ModelError(f"This batch crosses the model's rotary threshold. {fix}")


def check_origin(batch: Batch) -> None:
    if not isinstance(batch, dict) or "sources" not in batch:
        raise ModelError("CausalLM takes its batches from SFTDataModule or SquadDataModule. Use one of those.")
