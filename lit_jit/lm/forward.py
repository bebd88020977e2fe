"""A batch's loss, through the packed path or the model's own forward."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from lit_jit.data.batch import Batch
from lit_jit.lm.attention.function import tree_attention_on
from lit_jit.lm.attention.tree import Branches, Tree
from lit_jit.lm.errors import ModelError
from lit_jit.lm.internals import is_compiled
from lit_jit.lm.lora import base_of
from lit_jit.lm.objectives import Loss, Objective


def batch_loss(model: PreTrainedModel, objective: Objective, batch: Batch, tree: Tree | None, training: bool) -> Loss:
    """With no tree, the rows are padded. In training, a mixture's auxiliary loss is part of the result."""
    if tree is not None:
        with _sparse_tied_embedding(model):
            return objective.loss(batch, packed_logits(model, batch, tree))
    logits, auxiliary_loss = _padded_forward(model, batch)
    loss = objective.loss(batch, logits)
    if training and isinstance(auxiliary_loss, Tensor):
        loss.total = loss.total + _auxiliary_weight(model) * loss.weight * auxiliary_loss
    return loss


def packed_logits(model: PreTrainedModel, batch: Batch, tree: Tree) -> Tensor:
    return tree_forward(model, batch["input_ids"], batch["position_ids"], tree, batch["sources"])


def tree_forward(
    model: PreTrainedModel,
    ids: Tensor,
    positions: Tensor,
    tree: Tree | Branches,
    slots: Tensor,
    cache: Cache | None = None,
) -> Tensor:
    """The logits at `slots` of the flattened rows."""
    inputs = {"input_ids": ids.view(1, -1), "position_ids": positions.view(1, -1)}
    caching = {"use_cache": False} if cache is None else {"use_cache": True, "cache": cache}
    with tree_attention_on(model):
        return model(**inputs, **caching, tree=tree, logits_to_keep=slots).logits[0]


def _padded_forward(model: PreTrainedModel, batch: Batch) -> tuple[Tensor, Tensor | None]:
    """The logits at the batch's sources, and the auxiliary loss."""
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "use_cache": False}
    if "logits_to_keep" in inspect.signature(base_of(model).forward).parameters:
        output = model(**inputs, logits_to_keep=batch["columns"])
        wanted = batch["places"]
    else:
        output = model(**inputs)
        wanted = batch["sources"]
    return output.logits.flatten(0, 1)[wanted], getattr(output, "aux_loss", None)


@contextmanager
def _sparse_tied_embedding(model: PreTrainedModel) -> Iterator[None]:
    """A tied head makes the embedding's gradient dense anyway.

    Adding the few rows that were looked up to that is far cheaper on a CPU than filling a second table with zeros.
    """
    embedding = model.get_input_embeddings()
    if not _may_be_sparse(model, embedding):
        yield
        return
    embedding.sparse = True
    try:
        yield
    finally:
        embedding.sparse = False


def _may_be_sparse(model: PreTrainedModel, embedding: nn.Module) -> bool:
    if not isinstance(embedding, nn.Embedding) or embedding.sparse:
        return False
    weight = embedding.weight
    is_tied = getattr(model.get_output_embeddings(), "weight", None) is weight
    if not (is_tied and weight.is_cpu and type(weight) is nn.Parameter):
        return False
    holders = (model, base_of(model), base_of(model).base_model, embedding)
    return not any(is_compiled(holder) for holder in holders)  # compilers do not take sparse gradients


def _auxiliary_weight(model: PreTrainedModel) -> float:
    for name in ("router_aux_loss_coef", "aux_loss_coef"):
        for owner in (base_of(model), model.config.get_text_config()):
            weight = getattr(owner, name, None)
            if weight is not None:
                return weight
    raise ModelError("The model has an auxiliary loss of unknown weight. Set its config.router_aux_loss_coef.")
