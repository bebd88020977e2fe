"""Adds to an export what transformers 4.57 needs to read it as 5.x does.

4.57 does not know `rope_parameters`, and would take its default `rope_theta` without a word.
"""

import json
from collections.abc import Callable
from pathlib import Path

_NEOX_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def add_older_names(folder: Path) -> None:
    _edit(folder / "config.json", _spell_out_rope)
    _edit(folder / "tokenizer_config.json", _rename_for_tokenizer)


def _edit(path: Path, change: Callable[[dict], None]) -> None:
    if path.exists():
        content = json.loads(path.read_bytes())
        change(content)
        path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _spell_out_rope(config: dict) -> None:
    """Settings for each kind of layer, as in Gemma 3, have no common older form."""
    scaling = dict(config.get("rope_parameters") or {})
    if "rope_type" not in scaling:
        return
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in scaling:
            config[_NEOX_NAMES[name] if config["model_type"] == "gpt_neox" else name] = scaling.pop(name)
    if scaling["rope_type"] != "default":
        config["rope_scaling"] = scaling


def _rename_for_tokenizer(config: dict) -> None:
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
