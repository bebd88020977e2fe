"""One face for transformers tokenizers and for objects with `text_to_ids` and `eos_id`."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from typing import Protocol, TypeAlias

from transformers import PreTrainedTokenizerBase

from lit_jit.data.errors import DataError
from lit_jit.data.notices import Notices

# Unicode noncharacters, which no real text has. Placed inside a special token's spelling, they mark it as text.
_GUARD = "\ufdd0\ufde7\ufdd3"


class PlainTokenizer(Protocol):
    """NeMo's kind. To generate text, it also needs `ids_to_text`."""

    eos_id: int

    def text_to_ids(self, text: str) -> Iterable[int]: ...


Tokenizer: TypeAlias = PreTrainedTokenizerBase | PlainTokenizer
TokenizerOrName: TypeAlias = str | Tokenizer | os.PathLike


def load_tokenizer(name: str | os.PathLike, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(os.fspath(name), trust_remote_code=trust_remote_code)
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what a folder with only a model config gives
            raise OSError("it has no vocabulary")
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise DataError(
            f"No tokenizer could be loaded from {name}: {reason} Check the name, or pass a tokenizer."
        ) from None
    return tokenizer


def plain(text: str) -> str:
    """`text` as the user wrote it, without what `Vocabulary.escape` added."""
    return text.replace(_GUARD, "")


class Vocabulary:
    def __init__(self, tokenizer: TokenizerOrName) -> None:
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(tokenizer)
        self.tokenizer: PreTrainedTokenizerBase = tokenizer  # or a plain one, whose methods `_is_plain` guards
        self._is_plain = self._has("text_to_ids")
        if not self._is_plain and not self._has("convert_tokens_to_ids"):
            raise DataError(
                f"The tokenizer is a {type(tokenizer).__name__}. "
                "Give a transformers tokenizer, or an object with text_to_ids and eos_id."
            )
        eos = getattr(tokenizer, "eos_id" if self._is_plain else "eos_token_id", None)
        if eos is None:
            raise DataError("The tokenizer has no end-of-text token, so answers could not end. Set its eos_token.")
        self.eos: int = eos
        self.specials = {} if self._is_plain else self._special_tokens()
        self.bos = None if self._is_plain else self._added_bos()
        spellings = sorted((text for text in self.specials if len(text) > 1), key=len, reverse=True)
        any_spelling = "|".join(map(re.escape, spellings)) or "(?!)"
        self.special_pattern = re.compile(f"({any_spelling})")

    @property
    def has_chat_template(self) -> bool:
        return not self._is_plain and bool(self.tokenizer.chat_template)

    def render_chat(self, messages: list[dict[str, str]]) -> str:
        return self.tokenizer.apply_chat_template(messages, tokenize=False)

    def escape(self, text: str, where: str, notices: Notices) -> str:
        """Keeps each special token's spelling in `text` from becoming that token."""
        escaped, count = self.special_pattern.subn(lambda match: match[0][0] + _GUARD + match[0][1:], text)
        if count:
            notices.add(
                "A cell spells a special token, which was kept as plain text. "
                "If the data is formatted already, set special_tokens=True",
                where,
            )
        return escaped

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        """Ids with no BOS or EOS added."""
        if self._is_plain:
            return [[int(token) for token in self.tokenizer.text_to_ids(text)] for text in texts]
        encoded = self._tokenize(texts, split_special_tokens=False)
        return [self._encode_escaped(text) if _GUARD in text else ids for text, ids in zip(texts, encoded, strict=True)]

    def with_bos(self, ids: list[int]) -> list[int]:
        """Exactly one BOS, for a tokenizer that uses one, however many a template wrote."""
        if self.bos is None:
            return ids
        start = next((index for index, token in enumerate(ids) if token != self.bos), len(ids))
        return [self.bos, *ids[start:]]

    def can_decode(self) -> bool:
        return not self._is_plain or self._has("ids_to_text")

    def decode(self, ids: list[int]) -> str:
        if not self.can_decode():
            raise DataError("Generating text needs a tokenizer that can decode. Give it an ids_to_text method.")
        if self._is_plain:
            return self.tokenizer.ids_to_text(ids)
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def digest(self) -> str | None:
        """Identifies what the tokenizer does. None where that cannot be known, and so nothing may be cached."""
        backend = None if self._is_plain else getattr(self.tokenizer, "backend_tokenizer", None)
        if backend is None or not type(self.tokenizer).__module__.startswith("transformers."):
            return None
        state = json.loads(backend.to_str())
        for setting in ("padding", "truncation"):  # any call of the tokenizer may change these
            state.pop(setting, None)
        identity = (state, self.tokenizer.chat_template, self.bos, self.eos, self.specials)
        return hashlib.sha256(repr(identity).encode()).hexdigest()

    def _has(self, method: str) -> bool:
        return callable(getattr(self.tokenizer, method, None))

    def _special_tokens(self) -> dict[str, int]:
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        spellings = [*self.tokenizer.all_special_tokens, *added]
        return {text: self.tokenizer.convert_tokens_to_ids(text) for text in spellings}

    def _added_bos(self) -> int | None:
        """Many tokenizers name a BOS that they never add."""
        bos = self.tokenizer.bos_token_id
        with_specials = self.tokenizer("a")["input_ids"]
        return bos if with_specials[:1] == [bos] and self.encode("a")[:1] != [bos] else None

    def _tokenize(self, texts: list[str], split_special_tokens: bool) -> list[list[int]]:
        if not texts:
            return []
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(texts, split_special_tokens=split_special_tokens, **options)["input_ids"]

    def _encode_escaped(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(self.special_pattern.split(text)):
            is_special = index % 2 == 1
            ids += [self.specials[part]] if is_special else self._tokenize([plain(part)], split_special_tokens=True)[0]
        return ids
