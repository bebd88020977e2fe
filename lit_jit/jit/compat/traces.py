"""What the Python code behind a graph does besides computing, read from Dynamo while it hands the graph over."""

import re
from dataclasses import dataclass, field

from torch._dynamo.symbolic_convert import InstructionTranslator

from lit_jit.jit.compat import entry

# In the way to an object, as Dynamo describes it. Along such a way, a module's copy would reach the original's object.
_OUTSIDE = r"Global|Import|Type|Cell|Closure|Defaults|__self__|__closure__|__class__|'func'|'args'\)"


@dataclass
class Trace:
    """What rerunning a module's `forward` on copies would repeat.

    Attributes:
        obstacle: Why that would repeat a side effect, or might.
        changed: The `id` of each Python object that the code changes.
    """

    obstacle: str | None = None
    changed: set[int] = field(default_factory=set)


def current_trace() -> Trace:
    """For a backend to call."""
    tracer = InstructionTranslator.current_tx()
    output = tracer.output
    if tracer.f_code.co_filename != entry.__file__ or output.compile_subgraph_reason.graph_break:
        return Trace("a graph break may hide a side effect")
    effects = output.side_effects
    changed = {
        key: variable
        for key, variable in effects.id_to_variable.items()
        if "Existing" in type(variable.mutation_type).__name__ and effects.is_modified(variable)
    }
    reaches_out = any(re.search(_OUTSIDE, repr(variable.source)) for variable in changed.values())
    if reaches_out or effects.tensor_hooks or output.random_calls:
        return Trace("it has side effects outside the module")
    return Trace(changed=set(changed))
