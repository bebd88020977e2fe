"""Teaches a model by DPO to prefer polite answers, on model-written pairs, and measures that on other topics."""

import lightning as L

import lit_jit

QUESTIONS = ["Can you help me learn about {}?", "I have a question about {}.", "What should I read on {}?"]
POLITE = ["Gladly. Which part of {} interests you most?", "Happy to help with {}. Where shall we start?"]
RUDE = ["No. Look up {} yourself.", "I do not care about {}.", "Why would anyone ask about {}?"]


def pairs(topics):
    asked = [(question, topic) for topic in topics.split() for question in QUESTIONS]
    for number, (question, topic) in enumerate(asked):
        chosen = POLITE[number % 2].format(topic)
        rejected = RUDE[number // 2 % 3].format(topic)
        yield {"prompt": question.format(topic), "chosen": chosen, "rejected": rejected}


training = list(pairs("tea bread rain honey chess glass snow coffee paper wool salt cheese rice soap ink silk"))
held_out = list(pairs("bridges violins glaciers magnets"))
folder = lit_jit.finetune(
    lit_jit.CausalLM("HuggingFaceTB/SmolLM2-135M-Instruct", objective=lit_jit.DPO(beta=0.1)),
    lit_jit.SFTDataModule(training, val_source=held_out, chat_template=True),
    L.Trainer(max_steps=20, gradient_clip_val=1.0),
    optim=lit_jit.optim.pytorch_adam_with_flat_lr(5e-6),
)
print((folder / "summary.json").read_text())
