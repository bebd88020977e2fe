"""A batch's summed loss, through the packed path or the model's own forward."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from lit_jit.data.batches import Batch
from lit_jit.lm.attention import Branches, Tree, attention_set_to
from lit_jit.lm.errors import ModelError
from lit_jit.lm.lora import base_of


def tree_forward(
    model: Any, ids: Tensor, positions: Tensor, tree: Tree | Branches, keep: Tensor, **extra: Any
) -> Tensor:
    """Logits at the flat slots `keep`."""
    inputs = {"input_ids": ids.view(1, -1), "position_ids": positions.view(1, -1), "use_cache": False}
    with attention_set_to(model):
        return model(**inputs | extra, tree=tree, logits_to_keep=keep).logits[0]


def packed_logits(model: Any, batch: Batch, tree: Tree) -> Tensor:
    return tree_forward(model, batch["input_ids"], batch["position_ids"], tree, batch["sources"])


@contextmanager
def _sparse_tied_embedding(model: Any) -> Iterator[None]:
    """A tied head makes the embedding's gradient dense anyway. Adding the few rows that were looked up to that is
    far cheaper on a CPU than filling a second table with zeros."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    applies = isinstance(embedding, nn.Embedding) and getattr(head, "weight", None) is embedding.weight
    applies = applies and not embedding.sparse and embedding.weight.is_cpu and type(embedding.weight) is nn.Parameter
    # Compilers do not take sparse gradients.
    holders = (model, base_of(model), base_of(model).base_model, embedding)
    if not applies or any(holder._compiled_call_impl is not None for holder in holders):
        yield
        return
    embedding.sparse = True
    try:
        yield
    finally:
        embedding.sparse = False


def summed_loss(model: Any, batch: Batch, tree: Tree | None, auxiliary: bool) -> Tensor:
    if tree is not None:
        with _sparse_tied_embedding(model):
            return _cross_entropy(packed_logits(model, batch, tree), batch)
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "use_cache": False}
    if "logits_to_keep" in inspect.signature(base_of(model).forward).parameters:
        output, picks = model(**inputs, logits_to_keep=batch["columns"]), batch["places"]
    else:
        output, picks = model(**inputs), batch["sources"]
    loss = _cross_entropy(output.logits.flatten(0, 1)[picks], batch)
    if auxiliary and isinstance(getattr(output, "aux_loss", None), Tensor):
        loss = loss + _auxiliary_weight(model) * batch["weight"] * output.aux_loss
    return loss


def _cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    return (F.cross_entropy(logits.float(), batch["targets"], reduction="none") * batch["weights"]).sum()


def _auxiliary_weight(model: Any) -> float:
    for name in ("router_aux_loss_coef", "aux_loss_coef"):
        for owner in (base_of(model), model.config.get_text_config()):
            if (weight := getattr(owner, name, None)) is not None:
                return weight
    raise ModelError("The model has an auxiliary loss of unknown weight. Set its config.router_aux_loss_coef.")
