"""The settings that recipes share. Each group is a dataclass, whose docstring is its heading in `--help`.

Its methods turn it into a part of the config, and import what they need, so that `--help` does not wait for torch.
"""

import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import dataclass

from lit_jit.cli.settings.data import DataSettings
from lit_jit.cli.settings.hardware import CompilerSettings, HardwareSettings
from lit_jit.cli.settings.model import ModelSettings, OptimizerSettings
from lit_jit.cli.settings.output import OutputSettings
from lit_jit.cli.settings.run import RunSettings, ValidationSettings


@dataclass(frozen=True)
class RecipeSettings:
    run: RunSettings
    data: DataSettings
    optimizer: OptimizerSettings
    model: ModelSettings
    compiler: CompilerSettings
    hardware: HardwareSettings
    validation: ValidationSettings
    output: OutputSettings

    @staticmethod
    def from_flat(values: Mapping[str, object]) -> "RecipeSettings":
        groups = {}
        for name, kind in _GROUPS.items():
            own = {field.name: values[field.name] for field in dataclasses.fields(kind) if field.name in values}
            groups[name] = kind(**own)
        return RecipeSettings(**groups)


_GROUPS: dict[str, type] = inspect.get_annotations(RecipeSettings)


def flat_parameters() -> list[inspect.Parameter]:
    return [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for kind in _GROUPS.values()
        for field in dataclasses.fields(kind)
    ]


def help_by_heading() -> dict[str, dict[str, str]]:
    return {
        str(kind.__doc__): {field.name: field.metadata["help"] for field in dataclasses.fields(kind)}
        for kind in _GROUPS.values()
    }
