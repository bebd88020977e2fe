"""One face for transformers tokenizers and for objects with `text_to_ids` and `eos_id`."""

import hashlib
import json
import os
import re
from typing import Any

from lit_jit.data.errors import DataError
from lit_jit.data.notices import Notices

# Unicode noncharacters, which no real text has. Placed inside a special token's spelling, they mark it as text.
_GUARD = "\ufdd0\ufde7\ufdd3"


def load_tokenizer(name: Any, trust_remote_code: bool = False) -> Any:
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
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer = (
            load_tokenizer(tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer
        )
        self.native = not _has(tokenizer, "text_to_ids")
        if self.native and not _has(tokenizer, "convert_tokens_to_ids"):
            raise DataError(
                f"The tokenizer is a {type(tokenizer).__name__}. "
                "Give a transformers tokenizer, or an object with text_to_ids and eos_id."
            )
        self.eos: Any = getattr(tokenizer, "eos_token_id" if self.native else "eos_id", None)
        if self.eos is None:
            raise DataError("The tokenizer has no end-of-text token, so answers could not end. Set its eos_token.")
        self.bos, self.specials = None, {}
        if self.native:
            added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
            self.specials = {
                text: tokenizer.convert_tokens_to_ids(text) for text in [*tokenizer.all_special_tokens, *added]
            }
            if tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id] != self.encode("a")[:1]:
                self.bos = tokenizer.bos_token_id
        spellings = sorted((text for text in self.specials if len(text) > 1), key=len, reverse=True)
        self.special_pattern = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    def escape(self, text: str, where: str, notices: Notices) -> str:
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
        if not self.native:
            return [[int(token) for token in self.tokenizer.text_to_ids(text)] for text in texts]
        encoded = self._native(texts, split_special_tokens=False)
        return [self._guarded(text) if _GUARD in text else ids for text, ids in zip(texts, encoded, strict=True)]

    def with_bos(self, ids: list[int]) -> list[int]:
        """Exactly one BOS, for a tokenizer that uses one, however many a template wrote."""
        if self.bos is None:
            return ids
        start = next((index for index, token in enumerate(ids) if token != self.bos), len(ids))
        return [self.bos, *ids[start:]]

    def can_decode(self) -> bool:
        return self.native or _has(self.tokenizer, "ids_to_text")

    def decode(self, ids: list[int]) -> str:
        if self.native:
            return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if not self.can_decode():
            raise DataError("Generating text needs a tokenizer that can decode. Give it an ids_to_text method.")
        return self.tokenizer.ids_to_text(ids)

    def digest(self) -> str | None:
        """Identifies what the tokenizer does; None where that cannot be known, and so nothing may be cached."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None) if self.native else None
        if backend is None or not type(self.tokenizer).__module__.startswith("transformers."):
            return None
        state = {
            key: value for key, value in json.loads(backend.to_str()).items() if key not in ("padding", "truncation")
        }
        return hashlib.sha256(
            repr((state, self.tokenizer.chat_template, self.bos, self.eos, self.specials)).encode()
        ).hexdigest()

    def _native(self, texts: list[str], split_special_tokens: bool) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(texts, split_special_tokens=split_special_tokens, **options)["input_ids"] if texts else []

    def _guarded(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(self.special_pattern.split(text)):
            ids += [self.specials[part]] if index % 2 else self._native([plain(part)], split_special_tokens=True)[0]
        return ids


def _has(tokenizer: Any, name: str) -> bool:
    return callable(getattr(tokenizer, name, None))
