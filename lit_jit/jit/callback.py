"""The callback that users add to their Trainer."""

import warnings
import weakref
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import pytorch_lightning
import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch import nn
from typing_extensions import override

from lit_jit.jit import dynamo
from lit_jit.jit.backends import check_backend
from lit_jit.jit.backends.inductor import check_accumulation, uses_cuda_graphs
from lit_jit.jit.config import JitConfig, backend_name, unused_options
from lit_jit.jit.errors import JitConfigError
from lit_jit.jit.group import Group
from lit_jit.jit.install import install, installed, uninstall
from lit_jit.jit.lengths import varying_length
from lit_jit.jit.report import JitReport, headline, totals
from lit_jit.jit.select import select, structure


# The Trainers of the two packages each check for their own class.
class JitTransform(Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Compiles a LightningModule's inner module in place, and keeps a `report` of what really compiled.

    Args:
        config: One `JitConfig`, or a list of them for different parts. `None` means `JitConfig()`.
    """

    def __init__(self, config: JitConfig | list[JitConfig] | None = None) -> None:
        given = JitConfig() if config is None else config
        configs = list(given) if isinstance(given, Sequence) else [given]
        for item in configs:
            if not isinstance(item, JitConfig):
                raise JitConfigError(f"JitTransform got {config!r}. Give it a JitConfig, or a list of them.")
        self.config = given
        self.report = JitReport()
        self._configs = [item for item in configs if backend_name(item)]
        for item in self._configs:
            check_backend(item)
            if unused := unused_options(item):
                rank_zero_warn(f"JitTransform: the {backend_name(item)} backend ignores {' and '.join(unused)}.")
        self._forget()

    def _forget(self) -> None:
        self._owner: weakref.ref[nn.Module] | None = None
        self._groups: dict[Hashable, Group] = {}
        self._warned: set[str] = set()
        self._calls_before: list[int] = []
        self._shown = ""
        self._settled = self._announced = self._cuda_graphs = False

    @property
    def _runs_custom_ops(self) -> bool:
        """Read by models that have both a custom operator and a portable form of it."""
        return all(backend_name(config) == "torch" for config in self._configs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("config", "report", "_configs")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    @override
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        for config in self._configs:
            check_accumulation(config, trainer.accumulate_grad_batches, pl_module.device)
        with suppress(JitConfigError):  # another callback may yet add the modules; the next hook insists
            self._install(trainer, pl_module)

    def _on_stage_start(self, trainer: Any, pl_module: Any) -> None:
        self._install(trainer, pl_module)
        self._settled = False

    def _on_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
        first = not self._settled
        if first:  # once more, now that every callback has had its turn to add adapters
            self._install(trainer, pl_module)
            self._settled = True
            if self.report.modules and not self._announced:
                labels = "; ".join(module.label for module in self.report.modules[:3])
                rank_zero_info(f"JitTransform: compiling {labels}. The first steps wait for the compiler.")
        # Only a stage's first batch is read, since that waits for a GPU. CUDA graphs need fixed shapes.
        length = varying_length(batch) if first and self._groups and not self._cuda_graphs else None
        for group in self._groups.values():
            group.varying_length = length
        if self._cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        self._calls_before = [sum(module.calls.values()) for module in self.report.modules]

    def _on_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        for module, before in zip(self.report.modules, self._calls_before, strict=False):
            if module.verify and "eager_seconds" in module.verify:
                calls = (sum(module.calls.values()) - before) * trainer.accumulate_grad_batches
                module.verify.setdefault("calls_per_step", calls)
        if self.report.modules and not self._announced:
            self._announced = True
            rank_zero_info(headline(self.report))

    def _on_stage_end(self, trainer: Any, pl_module: Any) -> None:
        if not self._configs or (trainer.state.fn == "fit" and not trainer.training):
            return
        if (table := str(self.report)) != self._shown:
            self._shown = table
            rank_zero_info(f"\n{table}")  # a progress bar may hold the line
        for logger in trainer.loggers:
            logger.log_metrics({f"jit/{k}": float(v) for k, v in totals(self.report).items()}, trainer.global_step)
        if self.report.modules and not self.report.graphs and not self._warned:
            self._warned.add("no graphs")
            reasons = " ".join(remark for module in self.report.modules for remark in module.remarks()[:1])
            warnings.warn(f"JitTransform compiled zero graphs, so the model ran eagerly: {reasons}", stacklevel=2)

    on_train_start = on_validation_start = on_test_start = on_predict_start = _on_stage_start
    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _on_batch_start
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _on_batch_end
    on_train_end = on_validation_end = on_test_end = on_predict_end = _on_stage_end

    def _install(self, trainer: Any, pl_module: Any) -> None:
        """Bring the model in line with the configs. Groups outlive this, so repeating it compiles nothing again."""
        if self._owner is None or self._owner() is not pl_module:
            self._forget()
            self._owner, self.report = weakref.ref(pl_module), JitReport()
        last = [callback for callback in trainer.callbacks if isinstance(callback, JitTransform)][-1:]
        if last and last[0] is not self:
            self.report.notes = ["Replaced by a later JitTransform in the same Trainer."]
            return
        chosen = self._choose(pl_module)
        uninstall(pl_module)
        for group in self._groups.values():
            group.report.calls = {name: count for name, count in group.report.calls.items() if count}
        for index, name, module in chosen:
            key = (index, structure(module))
            if key not in self._groups:
                config, kind = self._configs[index], type(module).__name__
                self._groups[key] = Group(config, kind, name, self._warned, trainer.global_rank)
            install(module, name, self._groups[key])
        self.report.modules = [group.report for group in self._groups.values() if group.report.calls]
        self._cuda_graphs = pl_module.device.type == "cuda" and any(map(uses_cuda_graphs, self._configs))
        if installed(pl_module):
            pl_module._compiled = True
        else:
            vars(pl_module).pop("_compiled", None)

    def _choose(self, pl_module: nn.Module) -> list[tuple[int, str, nn.Module]]:
        theirs = {part for m in pl_module.modules() if dynamo.compiled_by_user(m) for part in m.modules()}
        chosen = []
        selected: dict[nn.Module, tuple[int, str]] = {}
        for index, config in enumerate(self._configs):
            for name, module in select(pl_module, config.module_selector):
                if theirs.intersection(module.modules()):
                    note = f"{name} is already compiled, so it was left alone."
                    if note not in self.report.notes:
                        self.report.notes.append(note)
                    continue
                for other, (other_index, other_name) in selected.items():
                    if other_index != index and (module in other.modules() or other in module.modules()):
                        raise JitConfigError(
                            f"Two configs overlap: one selects {other_name} and another {name}. "
                            "Give each its own module_selector."
                        )
                selected[module] = (index, name)
                chosen.append((index, name, module))
        return chosen
