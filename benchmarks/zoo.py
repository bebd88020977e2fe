"""Every model of the test zoo under a default Trainer: what compiled, and the distance from eager's weights.

python -m benchmarks.zoo [--selector SELECTOR] [--only MODEL ...] [--backends BACKEND ...]
"""

import argparse
import contextlib
import io
import logging
import tempfile
import warnings

from lit_jit import JitConfig, JitTransform
from tests.jit.zoo import ZOO, fit_by_default


def trained_state(name: str, *callbacks: JitTransform) -> dict:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        return fit_by_default(name, *callbacks, folder=folder).state_dict()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--selector", default="@auto")
    parser.add_argument("--only", nargs="+", choices=list(ZOO), default=list(ZOO))
    parser.add_argument("--backends", nargs="+", default=["torch", "thunder", "onnxruntime"])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| Model | Backend | Coverage | Steps compiled | Graphs | Largest difference | Fallbacks |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.only:
        expected = trained_state(name)
        for backend in arguments.backends:
            transform = JitTransform(JitConfig(arguments.selector, **{f"use_{backend}": True}))
            actual = trained_state(name, transform)
            worst = max(float((actual[key] - value).abs().max()) for key, value in expected.items())
            report = transform.report
            fallbacks = "; ".join(reason for module in report.modules for reason in module.fallbacks)
            cells = [name, backend, f"{report.coverage:.2f}", f"{report.compiled_steps} of {report.steps}"]
            cells += [str(report.graphs), f"{worst:.0e}", fallbacks]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
