import torch

from lit_jit import SquadDataModule
from lit_jit.lm.attention.tree import Tree
from lit_jit.lm.loss.forward import batch_loss
from lit_jit.lm.loss.head import Head
from lit_jit.lm.loss.reference import Reference
from lit_jit.lm.objectives import CrossEntropy
from lit_jit.train.hardware import _recompute_pointwise
from tests.helpers import flat_gradient, questions, tiny_model


def step(tokenizer):
    """The bytes kept for the backward pass, its count of matmuls, and the gradient."""
    torch.compiler.reset()
    model, kept = tiny_model(num_hidden_layers=1), {}
    model.model.layers[0].compile(backend="aot_eager")
    batch = next(iter(SquadDataModule(questions(), tokenizer, seq_length=256).train_dataloader()))

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss = batch_loss(
            model,
            CrossEntropy(),
            batch,
            Tree(batch["ends"], batch["position_ids"], "tiled"),
            Head(),
            False,
            Reference(),
        ).total
    with torch.profiler.profile() as profile:
        loss.backward()
    work = {event.key: event.count for event in profile.key_averages() if event.key in ("aten::mm", "aten::bmm")}
    return sum(kept.values()), work, flat_gradient(model)


def test_recipes_keep_less_for_the_backward_pass_and_repeat_no_matmul(tokenizer):
    with torch._functorch.config.patch(activation_memory_budget=1.0):
        plain = step(tokenizer)
        _recompute_pointwise()
        lean = step(tokenizer)
    assert lean[0] < 0.9 * plain[0] and lean[1] == plain[1] and len(plain[1]) == 2
    torch.testing.assert_close(lean[2], plain[2])
