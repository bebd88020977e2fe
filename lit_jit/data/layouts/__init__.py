"""rows -> examples. Each layout has a file here, and a place in `LAYOUTS`."""

from lit_jit.data.layouts.alpaca import Alpaca, Dolly
from lit_jit.data.layouts.base import Layout, Scoring
from lit_jit.data.layouts.chat import Chat, ChatPair, ShareGPT
from lit_jit.data.layouts.preference import Preference
from lit_jit.data.layouts.prompt import PromptAndCompletion
from lit_jit.data.layouts.squad import Squad
from lit_jit.data.layouts.text import Text
from lit_jit.data.layouts.tokenized import Tokenized

# The first that takes a source's columns is used. Add new ones at the end, so that released data reads as before.
LAYOUTS: list[type[Layout]] = [
    Squad,
    Chat,
    PromptAndCompletion,
    Alpaca,
    Text,
    ChatPair,
    ShareGPT,
    Dolly,
    Tokenized,
    Preference,
]


def scoring_of(name: str) -> Scoring:
    return next(layout.scoring for layout in LAYOUTS if layout.name == name)
