"""Where a CPU step's time goes."""

import re
from collections import Counter
from typing import Any

# Operators with all that they call. None of them calls another.
_KINDS = {
    "linear layers": r"aten::(add)?mm",
    "attention": r"lit_jit::tiled_attention.*|aten::_scaled_dot_product_flash_attention_for_cpu.*",
    "optimizer and norms of gradients": r"aten::_fused_adamw_|aten::linalg_vector_norm",
}


def seconds_by_kind(profile: Any) -> Counter[str]:
    found: Counter[str] = Counter()
    for event in profile.key_averages():
        for kind, pattern in _KINDS.items():
            if re.fullmatch(pattern, event.key):
                found[kind] += event.cpu_time_total / 1e6
    return found
