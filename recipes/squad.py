"""python -m recipes.squad"""

import fiddle as fdl

import lit_jit


def squad(
    *,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    data: str | list[str] = "rajpurkar/squad",
    val_data: str | list[str] | None = None,
    **settings: object,
) -> fdl.Config:
    """Fine-tune a language model to answer SQuAD questions, and score it before and after."""
    datamodule = fdl.Config(lit_jit.SquadDataModule, data, val_source=val_data)
    return lit_jit.finetune_config(model, datamodule, **settings)


if __name__ == "__main__":
    lit_jit.run_recipe(squad)
