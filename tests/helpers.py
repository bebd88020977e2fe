"""Shared by all tests."""

import random
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import lightning as L
import pytest
import torch
from packaging.version import Version

ROOT = Path(__file__).parent.parent
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


def full(*values, **options):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.full, **options)


def is_before(package, release):
    return Version(version(package)).release < Version(release).release


def needs(package, release, reason):
    return pytest.mark.skipif(is_before(package, release), reason=f"before {package} {release}, {reason}")


COMPILED_EXPERTS = needs("transformers", "5.23", "no compiler can follow the experts' backward pass in fp32")
ADAPTED_EXPERTS = needs("peft", "0.19", "experts get no adapters by default")


def trainer(**options):
    defaults = {"accelerator": "cpu", "max_epochs": 1, "logger": False, "enable_checkpointing": False}
    return L.Trainer(**QUIET | defaults | options)


def assert_same_state(actual, expected, tolerance=1e-4):
    actual, expected = (x if isinstance(x, dict) else x.state_dict() for x in (actual, expected))
    assert list(actual) == list(expected)
    torch.testing.assert_close(dict(actual), dict(expected), atol=tolerance, rtol=tolerance)


CHAT_TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def tiny_tokenizer(bos=False, merges=()):
    """Bytes, four special tokens and no pad token."""
    import tokenizers
    import transformers

    symbols = ["<eos>", "<bos>", "<start>", "<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    symbols += ["".join(pair) for pair in merges]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, list(merges)))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(symbols[:4])
    if bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", bos_token="<bos>", chat_template=CHAT_TEMPLATE
    )


def tiny_model(kind="llama", **options):
    import transformers

    size = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    size |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    size |= {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **size | options)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def questions(passages=5, seed=0):
    """Flat SQuAD rows whose answers differ widely in length."""
    rng, rows = random.Random(seed), []
    for number in range(passages):
        words = [rng.choice(["ab", "cde", "f", "gh"]) + str(rng.randrange(9)) for _ in range(rng.randint(4, 12))]
        for index in range(rng.randint(2, 4)):
            answer = " ".join(words[: rng.choice([1, 1, len(words)])])
            rows.append(
                {"id": f"{number}-{index}", "context": " ".join(words), "question": f"q{index}?", "answer": answer}
            )
    return rows


def pairs(rows):
    return [
        (f"### Instruction:\n{r['context']}\n\n### Input:\n{r['question']}\n\n### Response:\n", r["answer"])
        for r in rows
    ]


def own_loss(model, tokenizer, texts, weights=None):
    """The reference: the model's own loss, one example at a time, as a mean over completion tokens."""
    total, count = 0, 0
    for (prompt, completion), weight in zip(texts, weights or [1] * len(texts), strict=True):
        head, tail = tokenizer.encode(prompt), [*tokenizer.encode(completion), tokenizer.eos_token_id]
        ids, labels = torch.tensor([head + tail]), torch.tensor([[-100] * len(head) + tail])
        total = total + model(input_ids=ids, labels=labels, use_cache=False).loss * len(tail) * weight
        count += len(tail) * weight
    return total / count


def flat_gradient(model):
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


def python(*arguments, **options):
    """Run Python from the project's root."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        **{"cwd": ROOT, "capture_output": True, "text": True, "timeout": 600} | options,
    )


def succeeds(*arguments, **options):
    done = python(*arguments, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
    return done
