"""python -m recipes.squad"""

from typing import Any

import lit_jit


def squad(
    *,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    data: str = "rajpurkar/squad",
    val_data: str | None = None,
    **settings: Any,
) -> Any:
    """Fine-tune a language model to answer SQuAD questions, and score it before and after."""
    import fiddle as fdl

    datamodule = fdl.Config(lit_jit.SquadDataModule, data, val_source=val_data)
    return lit_jit.finetune_config(model, datamodule, **settings)


if __name__ == "__main__":
    lit_jit.run_recipe(squad)
