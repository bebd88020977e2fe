"""What a tuned run tells its user."""

import math

from lit_jit.jit.measure.profile import PRESUMED
from lit_jit.jit.tuning.options import NOT_ALLOWED, step_options
from lit_jit.jit.tuning.search import NO_ROOM, UNPAID, Search

_WORTH_A_LINE = 1.1
SEARCHING = "JitTransform: timing plans on the run's own steps. Some of these steps may wait for the compiler."
DETERMINISTIC = (
    "JitTransform: deterministic=True rules out timing, and no plan is remembered for this run, so it uses the fixed "
    "defaults. Tune once without deterministic=True and with a cache_dir, or give tune= the name of a plan."
)


def announcement(search: Search, first_step: int, global_step: int) -> str:
    """Every step that it names is a value of the Trainer's `global_step`."""
    line = f"JitTransform: chose '{search.best.name}' at step {global_step}"
    if search.eager_seconds is None:
        return f"{line}, since the run was too short to time anything."
    cost = search.seconds - search.steps * search.eager_seconds / search.speedup
    line += f": {search.speedup:.2f} times eager's speed. The search cost {max(cost, 0):.1f} s"
    line += f", {search.compile_seconds:.1f} s of it compiling" if search.compile_seconds else ""
    if search.speedup <= 1:
        return f"{line}."
    behind = search.seconds - search.steps * search.eager_seconds
    if behind <= 0:
        return f"{line}, and the gain has repaid that already."
    saving = search.eager_seconds * (1 - 1 / search.speedup)
    pace = (global_step - first_step) / (search.steps + 1)  # `global_step` counts the steps of all optimizers
    return f"{line}, and the gain repays that by step {global_step + math.ceil(behind / saving * pace):,}."


def notes(search: Search, compiles: bool) -> list[str]:
    """Of the options that a longer run might have tried, and of what ruled out every compiled plan."""
    found = []
    reasons = {search.not_tried.get(option.name) for option in step_options() if option.selector}
    if compiles and len(reasons) == 1 and reasons.isdisjoint([None, UNPAID, NO_ROOM]):
        found.append(f"Nothing was compiled, since {reasons.pop()}.")
    for reason in (UNPAID, NO_ROOM):
        if names := [name for name, why in search.not_tried.items() if why == reason]:
            found.append(f"Not tried, since {reason}: {', '.join(names)}.")
    return found


def offer(search: Search) -> str | None:
    """What the most promising permission would gain. About two thirds of an option's best case come true."""
    forbidden = [option for option in step_options() if search.not_tried.get(option.name) == NOT_ALLOWED]
    speeds = {option.name: 1 / (1 - 2 / 3 * option.shortens(search.shares)) for option in forbidden}
    best = max(speeds, key=speeds.__getitem__, default=None)
    if best is None or search.shares == PRESUMED or speeds[best] < _WORTH_A_LINE:
        return None
    return (
        f"allow=[{best!r}] would probably make the step {speeds[best]:.1f} times as fast again, with coarser rounding."
    )


def dropped(plan: str, speedup: float, step: int) -> str:
    return f"'{plan}' had slowed to {speedup:.2f} times eager's speed, so the run is eager from step {step} on."
