"""What the callback drives. Importing this needs torch's private names, which `support.py` asks about first."""

from lightning.pytorch import LightningModule, Trainer

from lit_jit.jit.backends import check_backend
from lit_jit.jit.backends.inductor import check_accumulation, check_sharding
from lit_jit.jit.compilation import Compilation
from lit_jit.jit.config import JitConfig, backend_name
from lit_jit.jit.report import JitReport
from lit_jit.jit.tracker import Tracker
from lit_jit.jit.tuning.plans import Plan
from lit_jit.jit.tuning.tuner import Tuner


def new_engine(configs: list[JitConfig], tune: bool | str | None, report: JitReport, rank: int) -> Compilation | Tuner:
    compiling = [config for config in configs if backend_name(config)]
    for config in compiling:
        check_backend(config)
    if not tune:
        return Compilation(compiling, Tracker(report, rank))
    return Tuner(configs, report, rank, Plan.named(tune) if isinstance(tune, str) else None)


def check_fit(configs: list[JitConfig], trainer: Trainer, module: LightningModule) -> None:
    for config in configs:
        check_accumulation(config, trainer.accumulate_grad_batches, module.device)
        check_sharding(config, module, module.device)
