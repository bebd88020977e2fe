"""What to do about a recompile, from the text of the guard that failed."""

import re

_SHAPES = r"(size|stride|rank) mismatch|\.size\(\)|\.stride\(\)"
_ADVICE = {
    _SHAPES: "Keep that input to a few shapes: pad it to a fixed size or a few buckets.",
    r"layer_idx|layer_id\b|layer_number": (
        "Each block reads its own index, so the blocks cannot share a graph. If it is for a key-value cache, train "
        "with use_cache=False; otherwise select the whole model with module_selector=''."
    ),
    r"_hooks": "Hooks come and go inside the compiled part. Register them once, or on the selected module itself.",
    r"\blen\(|keys|__contains__|dict_contains": (
        "A list or dict that the compiled code uses keeps changing. Update it outside, as in on_train_batch_end."
    ),
    r"requires_grad|GLOBAL_STATE|\.training\b|dispatch key": (
        "The code is called in many modes (gradients, autocast, train and eval). Keep to a few of them."
    ),
    r"(dtype|device) mismatch": "That input keeps changing its type or device. Convert it before the call.",
    r"check_(obj|type)_id|check_type|_id\(": "That is a new object or class in each call. Create it once and reuse it.",
    r"== (True|False)|is (not )?None": "The code takes many different branches. Keep them outside the compiled part.",
    r"""== ['"]""": "That string keeps changing. Leave it out of the compiled code, or keep it to a few values.",
    r" [=<>]=? ": (
        "That Python number keeps changing, or differs between blocks. Hand it over as a tensor, and keep it one."
    ),
}


def is_about_shapes(cause: str) -> bool:
    return bool(re.search(_SHAPES, cause))


def about_recompile(cause: str) -> str:
    fitting = (advice for pattern, advice in _ADVICE.items() if re.search(pattern, cause))
    return next(fitting, "Keep that value the same from call to call.")
