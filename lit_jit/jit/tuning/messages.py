"""What the tuner tells the user."""

import math

from lit_jit.jit.tuning.search import Search

SEARCHING = "JitTransform: timing plans on the run's own steps. Some of these steps may wait for the compiler."
REMEMBERED = "from cache_dir, since deterministic=True rules out timing"
DETERMINISTIC = (
    "JitTransform: deterministic=True rules out timing, and no plan is remembered for this run, so it uses the fixed "
    "defaults. Tune once without deterministic=True and with a cache_dir, or give tune= the name of a plan."
)


def announcement(search: Search, global_step: int) -> str:
    line = f"JitTransform: chose '{search.best.name}' at step {global_step}"
    if search.eager_seconds is None:
        return f"{line}, since the run was too short to time anything."
    cost = search.seconds - search.steps * search.eager_seconds / search.speedup
    line += f": {search.speedup:.2f} times eager's speed. The search cost {max(cost, 0):.1f} s"
    line += f", {search.compile_seconds:.1f} s of it compiling" if search.compile_seconds else ""
    step = break_even_step(search)
    return f"{line}." if step is None else f"{line}, and the gain repays that by step {step:,}."


def break_even_step(search: Search) -> int | None:
    """Where the run has caught up with an eager one, counted from the start of the search."""
    if search.eager_seconds is None or search.speedup <= 1:
        return None
    behind = search.seconds - search.steps * search.eager_seconds
    saving = search.eager_seconds * (1 - 1 / search.speedup)
    return search.steps + max(math.ceil(behind / saving), 0)


def notes(search: Search) -> list[str]:
    found = []
    if search.unpaid:
        found.append(f"Not tried, since the steps that were left could not repay it: {', '.join(search.unpaid)}.")
    if search.untried:
        found.append(f"Not tried, since the search had reached its limit: {', '.join(search.untried)}.")
    return found


def waiting(share: float) -> str:
    return (
        f"The run waits for its data loader {share:.0%} of the time, and no plan shortens that. "
        "Give the DataLoader more num_workers, or prepare the data beforehand."
    )
