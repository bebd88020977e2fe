"""The datamodules that feed `CausalLM`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch.utils.data import DataLoader
from typing_extensions import override

from lit_jit import formats
from lit_jit.data.batch import Batch
from lit_jit.data.cache import CacheEntry
from lit_jit.data.errors import DataError
from lit_jit.data.layouts.reader import ExampleReader
from lit_jit.data.needs import HasNeeds, ModelNeeds
from lit_jit.data.notices import Notices, warn_all
from lit_jit.data.order import OrderedDataModule, refuse_changes
from lit_jit.data.packing.dataset import rows_per_device
from lit_jit.data.packing.schedule import Step
from lit_jit.data.prepared import PreparedData, RowSettings, longest_example
from lit_jit.data.sources import Source, first_of, open_source, splits_for
from lit_jit.data.tokenizing import LastEntry, Tokenizing
from lit_jit.data.vocabulary import TokenizerOrName, Vocabulary
from lit_jit.lightning_internals import datamodule_of

_PACKINGS = ("shared", "packed", "padded")
_MAX_EXAMPLE_LENGTH = 4096  # with seq_length=None
_PREDICTION_BATCH_SIZE = 16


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

    _squad_only = False

    def __init__(
        self,
        source: Source,
        tokenizer: TokenizerOrName | None = None,
        *,
        val_source: Source | None = None,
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
        _check_count("seq_length", seq_length, least=4)
        _check_count("micro_batch_size", micro_batch_size, least=1)
        _check_count("seed", seed, least=0)
        _check_count("eval_examples", eval_examples, least=0)
        self.source = source
        self.tokenizer = tokenizer
        self.val_source = val_source
        self.val_fraction = val_fraction
        self.seq_length = seq_length
        self.micro_batch_size = micro_batch_size
        self.packing = packing
        self.shuffle = shuffle
        self.seed = seed
        self.special_tokens = special_tokens
        self.eval_examples = eval_examples
        self.prepared_data: PreparedData | None = None  # by the latest `setup`
        self._reader = ExampleReader(prompt, completion, weight_column, encoding, self._squad_only)
        self._needs = ModelNeeds()
        self._resumed: dict = {}  # what the run being resumed had resolved
        self._last_entry = LastEntry()
        self._packed_for: tuple | None = None

    def preview(self, count: int) -> Iterator[dict[str, str]]:
        """The source's first examples as read: before splitting, shortening or the end-of-text token."""
        notices = Notices()
        vocabulary = functools.cache(self._load_vocabulary)
        split = first_of(open_source(self.source), "train")
        for layout, example in islice(self._reader.read(split, notices), count):
            yield {"prompt": layout.shown_prompt(example, vocabulary), "completion": example.completion or ""}
        warn_all(notices.messages())

    @override
    def setup(self, stage: str | None = None) -> None:
        """Ranks wait on the cache's lock while one of them tokenizes, so there is no `prepare_data`."""
        super().setup(stage)
        if stage == "fit":
            self._resumed = {}
        module = self.trainer.lightning_module if self.trainer else None
        if isinstance(module, HasNeeds):
            self._needs = module.data_needs()
        self._prepare(stage if stage in ("validate", "test", "predict") else "fit", self._load_vocabulary())

    @override
    def train_dataloader(self) -> DataLoader:
        return self._loader_for("train")

    @override
    def val_dataloader(self) -> DataLoader | list:
        if self.prepared_data is None:
            self.setup("validate")
        return self._loader_for("val") if self._has_split("val") else []

    @override
    def test_dataloader(self) -> DataLoader | list:
        self.setup("test")
        return self._loader_for("test") if self._has_split("test") else self.val_dataloader()

    @override
    def predict_dataloader(self) -> DataLoader:
        return self._loader_for("predict")

    @override
    def state_dict(self) -> dict:
        state = super().state_dict()
        if self._has_split("train"):
            state["settings"] = self.resolved_settings()
        return state

    @override
    def load_state_dict(self, state_dict: dict) -> None:
        super().load_state_dict(state_dict)
        if "settings" not in state_dict or self.trainer is None or self.trainer.state.fn != "fit":
            return
        if self._resume_point.position == (
            0,
            0,
        ):  # nothing to spoil; Lightning's Tuner saves such a state around its trials
            return
        self._resumed = state_dict["settings"]
        self._prepare("fit", self.prepared_data.vocabulary if self.prepared_data else self._load_vocabulary())
        refuse_changes(self._resumed, self.resolved_settings())

    def resolved_settings(self) -> formats.Settings:
        """Everything that decides which examples each step gets. Empty where no training data is prepared."""
        if self.prepared_data is None or not self._has_split("train"):
            return {}
        return {
            "seq_length": self.prepared_data.row_length,
            "max_example_length": self.prepared_data.max_example_length,
            "micro_batch_size": self._rows_per_batch(self.prepared_data),
            "packing": self.prepared_data.packing,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "val_fraction": self.val_fraction,
            "devices": self._trainer_ranks,
            formats.DATA_CHECKSUM_KEY: self.prepared_data.splits["train"].table.stats.checksum[:16],
        }

    def _has_split(self, role: str) -> bool:
        return self.prepared_data is not None and role in self.prepared_data.splits

    def _load_vocabulary(self) -> Vocabulary:
        tokenizer = self._needs.tokenizer if self.tokenizer is None else self.tokenizer
        if tokenizer is None:
            raise DataError("There is no tokenizer. Give one to the datamodule, to CausalLM or to finetune.")
        return Vocabulary(tokenizer)

    def _prepare(self, stage: str, vocabulary: Vocabulary) -> None:
        needs = self._needs
        max_length = self.seq_length or self._resumed.get("max_example_length") or _MAX_EXAMPLE_LENGTH
        max_length = min(max_length, needs.max_length or max_length)
        entry = self._tokenize_source(stage, vocabulary, max_length)
        tables = entry.tables()
        why_padded = None if self.packing == "padded" else needs.why_not_packed(longest_example(tables))
        rows = RowSettings("padded" if why_padded else self.packing, needs.thresholds, self.eval_examples, self.seed)
        row_length = self.seq_length or self._resumed.get("seq_length")
        packed_for = (entry, rows, why_padded, self.seq_length)
        if (
            self.prepared_data
            and packed_for == self._packed_for
            and row_length in (None, self.prepared_data.row_length)
        ):
            self.prepared_data = dataclasses.replace(
                self.prepared_data, vocabulary=vocabulary, max_example_length=max_length
            )
            return
        splits, row_length = rows.pack(tables, row_length)
        self.prepared_data = PreparedData(splits, vocabulary, rows.packing, row_length, max_length, needs.thresholds)
        self._packed_for = packed_for
        if self._trainer_rank == 0:
            self._announce(self.prepared_data, entry.notices, why_padded)

    def _tokenize_source(self, stage: str, vocabulary: Vocabulary, max_length: int) -> CacheEntry:
        tokenizing = Tokenizing(
            splits=splits_for(stage, self.source, self.val_source),
            reader=dataclasses.replace(self._reader, labelled=stage != "predict"),
            vocabulary=vocabulary,
            max_example_length=max_length,
            special_tokens=self.special_tokens,
            val_fraction=self.val_fraction,
            seed=self.seed,
            shows_progress=self._trainer_rank == 0,
        )
        entry = tokenizing.run(self._last_entry)
        largest_id = max(stats.largest_id for stats in entry.stats.values())
        if self._needs.vocab_size and largest_id >= self._needs.vocab_size:
            raise DataError(
                f"The tokenizer gives the id {largest_id}, but the model has {self._needs.vocab_size} embeddings. "
                "Use the model's own tokenizer, or call resize_token_embeddings."
            )
        return entry

    def _announce(self, prepared: PreparedData, notices: list[str], why_padded: str | None) -> None:
        warn_all(notices)
        if why_padded:
            rank_zero_warn(f"Using packing='padded', because {why_padded}.")
        if "train" in prepared.splits:
            first_epoch = self._steps_of_epoch(prepared, "train")(0)
            rank_zero_info(prepared.describe(self._rows_per_batch(prepared), first_epoch))

    def _rows_per_batch(self, prepared: PreparedData) -> int:
        default = rows_per_device(self._trainer_device_type == "cpu", prepared.packing)
        return self.micro_batch_size or self._resumed.get("micro_batch_size") or default

    def _steps_of_epoch(self, prepared: PreparedData, role: str) -> Callable[[int], list[Step]]:
        batch_size = self._rows_per_batch(prepared)
        if role == "predict" and self.micro_batch_size is None:
            batch_size = _PREDICTION_BATCH_SIZE
        return functools.partial(
            prepared.splits[role].schedule.steps,
            batch_size=batch_size,
            rank=self._trainer_rank,
            ranks=self._trainer_ranks,
            shuffle=self.shuffle and role == "train",
            seed=self.seed,
        )

    def _loader_for(self, role: str) -> DataLoader:
        if not self._has_split(role):
            self.setup(role)
        assert self.prepared_data is not None
        dataset = self.prepared_data.dataset(role, self._rows_per_batch(self.prepared_data))
        return self._loader(dataset, self._steps_of_epoch(self.prepared_data, role), _as_is, training=role == "train")


class SquadDataModule(SFTDataModule):
    """`SFTDataModule` for SQuAD v1 and v2, in the official nested format, the hub's layout or flat rows."""

    _squad_only = True

    def __init__(
        self,
        source: Source = "rajpurkar/squad",
        tokenizer: TokenizerOrName | None = None,
        **options: Any,  # noqa: ANN401  (those of SFTDataModule)
    ) -> None:
        super().__init__(source, tokenizer, **options)


def prepared_data_of(trainer: Trainer) -> PreparedData | None:
    """None where the Trainer was given loaders, or a datamodule of another kind."""
    found = getattr(datamodule_of(trainer), "prepared_data", None)  # a user's wrapper may pass its attributes on
    return found if isinstance(found, PreparedData) else None


def _check_count(name: str, value: int | None, least: int) -> None:
    if value is not None and (not isinstance(value, int) or value < least):
        raise DataError(f"{name} is {value!r}. Give a whole number from {least} up.")


def _as_is(batch: Batch) -> Batch:
    return batch
