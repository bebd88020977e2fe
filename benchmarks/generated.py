"""Data shaped like SQuAD, and a model built from a config. Neither needs a network."""

import json
import random
import re
from pathlib import Path

from lit_jit import sample_path

SIZES = {
    "135m": {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9},
    "tiny": {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 3},
}


def _words() -> list[str]:
    articles = json.loads(sample_path().read_text(encoding="utf-8"))["data"]
    return re.findall(r"\S+", " ".join(article["paragraphs"][0]["context"] for article in articles))


def write_squad(path: Path, questions: int) -> None:
    """Nested and minified: five questions to a passage of about 125 words."""
    rng, words = random.Random(0), _words()
    with path.open("w", encoding="utf-8") as file:
        file.write('{"version":"1.1","data":[')
        for number in range(questions // 5):
            passage, qas = rng.choices(words, k=rng.randint(60, 190)), []
            context = " ".join(passage)
            for index in range(5):
                answer = " ".join(passage[(at := rng.randrange(len(passage) - 3)) : at + 3])
                answers = [{"text": answer, "answer_start": context.index(answer)}]
                qas.append(
                    {
                        "id": f"{number}-{index}",
                        "question": " ".join(rng.choices(words, k=10)) + "?",
                        "answers": answers,
                    }
                )
            article = {"title": str(number), "paragraphs": [{"context": context, "qas": qas}]}
            file.write("," * bool(number) + json.dumps(article, separators=(",", ":")))
        file.write("]}")


def write_model(folder: Path, size: str) -> None:
    """A random Llama, with a tokenizer that has a token for each word."""
    import tokenizers
    import transformers

    vocabulary = {word: index for index, word in enumerate(dict.fromkeys(["<eos>", "<unk>", *_words()]))}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(folder)
    entries = len(vocabulary) if size == "tiny" else 49152
    config = transformers.LlamaConfig(
        vocab_size=entries, num_key_value_heads=3, tie_word_embeddings=True, **SIZES[size]
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
