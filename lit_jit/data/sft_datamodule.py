"""The datamodules that feed `CausalLM`."""

import dataclasses
import math
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch.utils.data import DataLoader
from typing_extensions import override

from lit_jit.data.batches import Batch, RowDataset
from lit_jit.data.chat import render_chat
from lit_jit.data.errors import DataError
from lit_jit.data.examples import ExampleReader
from lit_jit.data.needs import ModelNeeds, rows_per_device
from lit_jit.data.notices import Notices, warn_all
from lit_jit.data.order import OrderedDataModule, refuse_changes
from lit_jit.data.prepare import Preparation
from lit_jit.data.schedule import Packer, Schedule
from lit_jit.data.source import Split, open_source
from lit_jit.data.store import TokenTable
from lit_jit.data.vocabulary import Vocabulary

_PACKINGS = ("shared", "packed", "padded")
# With seq_length=None: rows are this long unless an example needs more, up to the limit, or the data is tiny.
_USUAL_LENGTH, _AUTO_LIMIT, _FEWEST_ROWS = 1024, 4096, 16


class SFTDataModule(OrderedDataModule):
    """Supervised fine-tuning data, with loss on the completions only. See docs/data.md.

    Args:
        source: A hub id, a file, a folder, a `Dataset` or a list of dicts.
        tokenizer: A name, a transformers tokenizer, or an object with `text_to_ids` and `eos_id`. `None`: the model's.
        val_source: Validation data. Without it, the source's own validation split, else `val_fraction` of the source.
        prompt: A template over columns, such as `"{question}\\n"`. Without it, the columns decide the layout.
        completion: The template for the part that carries loss.
        weight_column: Weights each example's tokens in the mean.
        seq_length: Tokens in a row. `None` chooses from the data.
        micro_batch_size: Rows per device. `None` chooses from the hardware.
        packing: `"shared"` (packed rows, common prefixes once), `"packed"` or `"padded"`.
        encoding: Of text files, where the guess is wrong.
        special_tokens: Read a special token's spelling in a cell as that token.
        eval_examples: Validate and test on the first so many examples only.
    """

    _squad = False

    def __init__(
        self,
        source: Any,
        tokenizer: Any = None,
        *,
        val_source: Any = None,
        val_fraction: float = 0.1,
        prompt: str | None = None,
        completion: str | None = None,
        weight_column: str | None = None,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        packing: str = "shared",
        shuffle: bool = True,
        seed: int = 0,
        encoding: str | None = None,
        special_tokens: bool = False,
        eval_examples: int | None = None,
    ) -> None:
        super().__init__()
        if packing not in _PACKINGS:
            raise DataError(f"packing is {packing!r}. Use one of {', '.join(_PACKINGS)}.")
        if not 0 <= val_fraction < 1:
            raise DataError(f"val_fraction is {val_fraction}. Give a share from 0 up to, but not including, 1.")
        counts = {"seq_length": (seq_length, 4), "micro_batch_size": (micro_batch_size, 1), "seed": (seed, 0)}
        for name, (value, least) in (counts | {"eval_examples": (eval_examples, 0)}).items():
            if value is not None and (not isinstance(value, int) or value < least):
                raise DataError(f"{name} is {value!r}. Give a whole number from {least} up.")
        self.source, self.tokenizer, self.val_source, self.val_fraction = source, tokenizer, val_source, val_fraction
        self.seq_length, self.micro_batch_size, self.packing = seq_length, micro_batch_size, packing
        self.shuffle, self.seed, self.special_tokens, self.eval_examples = shuffle, seed, special_tokens, eval_examples
        self._reader = ExampleReader(prompt, completion, weight_column, encoding, self._squad)
        self._saved: dict[str, Any] = {}  # what the run being resumed resolved
        self._prepared_for: tuple | None = None
        self._tables: dict[str, TokenTable] = {}
        self._facts: dict[str, Any] = {}
        self._schedules: dict[str, Schedule] = {}
        self._needs = ModelNeeds()
        self._width = 0
        self._recent: dict[str, Any] = {}

    def preview(self, count: int) -> Iterator[dict[str, str]]:
        """The source's first examples as read: before splitting, shortening or the end-of-text token."""
        notices, vocabulary = Notices(), None
        for example in islice(self._reader.read(_first_of(open_source(self.source), "train"), notices), count):
            prompt = example.prompt
            if example.layout == "chat":
                vocabulary = vocabulary or self._vocabulary()
                text, spans = render_chat(example, vocabulary)
                prompt = text[: spans[-1][0]]
            yield {"prompt": prompt, "completion": example.completion or ""}
        warn_all(notices.messages())

    @override
    def setup(self, stage: str | None = None) -> None:
        """Ranks wait on the cache's lock while one of them tokenizes, so there is no `prepare_data`."""
        super().setup(stage)
        if stage == "fit":
            self._saved = {}
        module: Any = self.trainer.lightning_module if self.trainer else None
        self._needs = module._data_needs() if hasattr(module, "_data_needs") else self._needs
        self._vocabulary_in_use = self._vocabulary()
        self._prepare(stage if stage in ("validate", "test", "predict") else "fit")

    @override
    def train_dataloader(self) -> DataLoader:
        return self._loader_for("train")

    @override
    def val_dataloader(self) -> DataLoader | list:
        if not self._tables:
            self.setup("validate")
        return self._loader_for("val") if "val" in self._schedules else []

    @override
    def test_dataloader(self) -> DataLoader | list:
        self.setup("test")
        return self._loader_for("test") if "test" in self._schedules else self.val_dataloader()

    @override
    def predict_dataloader(self) -> DataLoader:
        return self._loader_for("predict")

    @override
    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({"settings": self._settings()} if "train" in self._tables else {})

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if "settings" not in state_dict or self.trainer is None or self.trainer.state.fn != "fit":
            return
        if self._resume_at == (0, 0):  # nothing to spoil; the Tuner saves such a state around its trials
            return
        self._saved = state_dict["settings"]
        self._prepare("fit")
        refuse_changes(self._saved, self._settings())

    def _settings(self) -> dict[str, Any]:
        """Everything that decides which examples each step gets."""
        return {
            "seq_length": self._width,
            "max_example_length": self._limit,
            "micro_batch_size": self._rows_per_batch(),
            "packing": self._packing,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "val_fraction": self.val_fraction,
            "devices": self._place[1],
            "the checksum of the training data": self._facts["train"]["digest"][:16],
        }

    def _vocabulary(self) -> Vocabulary:
        tokenizer = self._needs.tokenizer if self.tokenizer is None else self.tokenizer
        if tokenizer is None:
            raise DataError("There is no tokenizer. Give one to the datamodule, to CausalLM or to finetune.")
        return Vocabulary(tokenizer)

    def _rows_per_batch(self) -> int:
        on_cpu = self.trainer is None or self.trainer.strategy.root_device.type == "cpu"
        return self.micro_batch_size or self._saved.get("micro_batch_size") or rows_per_device(on_cpu, self._packing)

    def _prepare(self, kind: str) -> None:
        needs, vocabulary = self._needs, self._vocabulary_in_use
        limit = self.seq_length or self._saved.get("max_example_length") or _AUTO_LIMIT
        self._limit = min(limit, needs.max_length or limit)
        splits, hold_out = self._splits(kind)
        reader = dataclasses.replace(self._reader, labelled=kind != "predict")
        leader = self._place[0] == 0
        preparation = Preparation(reader, vocabulary, self._limit, self.special_tokens, progress=leader)
        tables, facts = preparation.tables(splits, hold_out, self.seed, self._recent)
        self._facts = facts["splits"]
        largest = max(split["largest_id"] for split in self._facts.values())
        if needs.vocab_size and largest >= needs.vocab_size:
            raise DataError(
                f"The tokenizer gives the id {largest}, but the model has {needs.vocab_size} embeddings. "
                "Use the model's own tokenizer, or call resize_token_embeddings."
            )
        longest = max(int(table.lengths.max()) for table in tables.values())
        reason = needs.why_not_packed(longest) if self.packing != "padded" else None
        state = (facts, reason, needs.thresholds, self.packing, self.seq_length, self.seed, self.eval_examples)
        width = self.seq_length or self._saved.get("seq_length")
        if state == self._prepared_for and width in (None, self._width):
            return
        self._prepared_for, self._tables, self._packing = state, tables, "padded" if reason else self.packing
        self._pack(width, longest)
        if leader:
            warn_all(facts["notices"])
            if reason:
                rank_zero_warn(f"Using packing='padded', because {reason}.")
            if "train" in tables:
                rank_zero_info(self._describe())

    def _splits(self, kind: str) -> tuple[dict[str, Split], float]:
        found = open_source(self.source)
        if kind == "predict":
            return {"predict": _first_of(found, "test", "train", "val")}, 0.0
        if kind == "test" and "test" in found:
            return {"test": found["test"]}, 0.0
        if "train" not in found and kind == "fit":
            raise DataError(
                f"{self.source} has no train split, only {', '.join(found) or 'others'}. Point to one file."
            )
        splits: dict[str, Split] = {role: found[role] for role in ("train", "val") if role in found}
        if self.val_source is not None:
            splits["val"] = _first_of(open_source(self.val_source), "val", "test", "train")
        return splits or {"val": _first_of(found)}, 0.0 if "val" in splits or not splits else self.val_fraction

    def _pack(self, width: int | None, longest: int) -> None:
        packers = {}
        for role, table in self._tables.items():
            count = self.eval_examples if role in ("val", "test") else None
            if count != 0:  # predictions come back in the source's order, one example a row
                packing, thresholds = ("padded", ()) if role == "predict" else (self._packing, self._needs.thresholds)
                packers[role] = Packer(table, packing, thresholds, count)
        if width is None or width < longest:  # the second: other data than a resumed run had, refused next
            enough_rows = max((packer.tokens() for packer in packers.values()), default=0) // _FEWEST_ROWS
            width = -(-max(longest, min(_USUAL_LENGTH, enough_rows)) // 64) * 64
        self._width = width
        self._schedules = {role: packer.schedule(width, self.seed) for role, packer in packers.items()}

    def _describe(self) -> str:
        rows, facts = self._schedules["train"].rows, self._facts["train"]
        tokens, laid = int(self._tables["train"].lengths.sum()), sum(rows.lengths)
        shape = (
            f"{len(rows.lengths):,} rows of {self._width} tokens, row fill {laid / len(rows.lengths) / self._width:.0%}"
        )
        if self._packing == "padded":
            dataset, steps = self._dataset("train"), self._plan("train")(0)
            used = sum(rows.lengths[row] for step in steps for row in step.rows)
            shape = f"padded rows, row fill {used / sum(math.prod(dataset.shape(step)) for step in steps):.0%}"
        validation = sum(map(len, self._schedules["val"].rows.members)) if "val" in self._schedules else 0
        return (
            f"Data: {facts['examples']:,} training examples in the {facts['layout']} layout "
            f"({facts['shortened']} shortened, {facts['skipped']} skipped), {validation:,} for validation. "
            f"{tokens:,} tokens, {tokens - laid:,} saved by sharing; {shape}."
        )

    def _dataset(self, role: str) -> RowDataset:
        members = self._schedules[role].rows.members
        packing = "padded" if role == "predict" else self._packing
        width = self._limit if packing == "padded" else self._width
        weight = self._facts[role]["target_weight"] / len(members)
        return RowDataset(
            self._tables[role], members, packing, width, self._rows_per_batch(), self._needs.thresholds, weight
        )

    def _plan(self, role: str) -> partial:
        size = self._rows_per_batch()
        if role == "predict" and self.micro_batch_size is None:
            size = 16
        shuffle = self.shuffle and role == "train"
        return partial(self._schedules[role].steps, size=size, place=self._place, shuffle=shuffle, seed=self.seed)

    def _loader_for(self, role: str) -> DataLoader:
        if role not in self._schedules:
            self.setup(role)
        pinned = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return self._loader(self._dataset(role), self._plan(role), role == "train", _as_is, pin_memory=pinned)


class SquadDataModule(SFTDataModule):
    """`SFTDataModule` for SQuAD v1 and v2, in the official nested format, the hub's layout or flat rows."""

    _squad = True

    def __init__(self, source: Any = "rajpurkar/squad", tokenizer: Any = None, **options: Any) -> None:
        super().__init__(source, tokenizer, **options)


def _first_of(splits: dict[str, Split], *roles: str) -> Split:
    for role in (*roles, *splits):
        if role in splits:
            return splits[role]
    raise DataError("The source has no train, validation or test split. Pass the split to use, as a Dataset.")


def _as_is(batch: Batch) -> Batch:
    return batch
