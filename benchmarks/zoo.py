"""Every model of the test zoo under every backend: graphs, fallbacks and the distance from eager's weights.

python -m benchmarks.zoo [BACKEND ...]
"""

import logging
import sys
import warnings

from lit_jit import JitConfig, JitTransform
from tests.jit.zoo import ZOO, fit_zoo


def main(backends: list[str]) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| Model | Backend | Graphs | Fallbacks | Largest difference | Why |\n|---|---|---|---|---|---|")
    for name in ZOO:
        expected = fit_zoo(name).state_dict()
        for backend in backends:
            transform = JitTransform(JitConfig(**{f"use_{backend}": True}))
            actual = fit_zoo(name, transform).state_dict()
            worst = max(float((actual[key] - value).abs().max()) for key, value in expected.items())
            report = transform.report
            why = next((reason for module in report.modules for reason in module.fallbacks), "")
            print(f"| {name} | {backend} | {report.graphs} | {report.fallbacks} | {worst:.0e} | {why} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["torch", "thunder", "onnxruntime"])
