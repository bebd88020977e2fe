"""python -m recipes.sft"""

import fiddle as fdl

import lit_jit


def sft(
    *,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    data: str | list[str],
    val_data: str | list[str] | None = None,
    prompt: str | None = None,
    completion: str | None = None,
    **settings: object,
) -> fdl.Config:
    """Fine-tune a language model on prompts and completions, instructions, chats or plain text."""
    datamodule = fdl.Config(lit_jit.SFTDataModule, data, val_source=val_data, prompt=prompt, completion=completion)
    return lit_jit.finetune_config(model, datamodule, **settings)


if __name__ == "__main__":
    lit_jit.run_recipe(sft)
