"""Fine-tunes a chat model with LoRA from Python. The chats are model-written, about a shop that does not exist."""

from pathlib import Path

import lightning as L

import lit_jit

folder = lit_jit.finetune(
    lit_jit.CausalLM("HuggingFaceTB/SmolLM2-135M-Instruct", peft=lit_jit.LoRA()),
    lit_jit.SFTDataModule(Path(__file__).with_name("chats.jsonl")),
    L.Trainer(max_steps=40, gradient_clip_val=1.0),
    optim=lit_jit.optim.pytorch_adam_with_cosine_annealing(warmup_steps=0.1, max_lr=1e-3),
)
print(f"The merged model is in {folder / 'model'}, and the adapter in {folder / 'adapter'}.")
