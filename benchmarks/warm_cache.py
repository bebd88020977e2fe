"""What a warm `cache_dir` saves at the start, on a ResNet and a BERT.

python -m benchmarks.warm_cache
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.process import measure


def train(name: str, compiled: bool, cache_dir: str | None) -> dict[str, Any]:
    import torch
    import transformers

    from benchmarks.clock import Clock, Timed, bare_trainer
    from benchmarks.contenders import Plain
    from lit_jit import JitConfig, JitTransform
    from lit_jit.train.hardware import choose_accelerator, choose_precision

    if name == "resnet18":
        config = transformers.ResNetConfig(depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic")
        model, key, inputs = (
            transformers.ResNetForImageClassification(config),
            "pixel_values",
            torch.randn(8, 3, 224, 224),
        )
    else:
        model = transformers.BertForSequenceClassification(transformers.BertConfig())
        key, inputs = "input_ids", torch.randint(30000, (4, 128))

    class Classifier(Plain):
        def training_step(self, batch: Any) -> torch.Tensor:
            return self.model(**{key: batch}, labels=batch.new_zeros(len(batch), dtype=torch.long)).loss

    accelerator = choose_accelerator("auto")
    timed = Timed(Clock(10, accelerator, choose_precision(accelerator)))
    transform = JitTransform(JitConfig("@blocks", use_torch=compiled, cache_dir=cache_dir))
    trainer = bare_trainer(timed, transform, accelerator=accelerator, precision=timed.clock.precision)
    trainer.fit(Classifier(model), torch.utils.data.DataLoader([inputs] * 100, batch_size=None))
    return timed.clock.result(inputs[0].numel()) | {"graphs": transform.report.graphs}


def main() -> None:
    for name in ("resnet18", "bert-base"):
        with tempfile.TemporaryDirectory() as folder:
            for label in ("eager", "cold", "warm"):  # each has a new temp folder, so only cache_dir can be warm
                if label == "warm":
                    shutil.move(Path(folder, "cache-cold"), Path(folder, "cache-warm"))
                arguments = json.dumps([name, label != "eager", str(Path(folder, f"cache-{label}"))])
                print(name, label, measure("benchmarks.warm_cache", arguments, scratch=Path(folder, label)), flush=True)


if __name__ == "__main__":
    print(json.dumps(train(*json.loads(sys.argv[1])))) if sys.argv[1:] else main()
