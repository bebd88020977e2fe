"""Two fits on two ranks. In the second, one rank's loader is slow."""

import json
import os
import sys
from pathlib import Path

from lit_jit import JitTransform
from tests.jit.accounting.planted import Waits, fit

if __name__ == "__main__":
    rank = int(os.environ.get("LOCAL_RANK", "0"))
    options = {"devices": 2, "strategy": "ddp", "default_root_dir": sys.argv[1]}
    reports = [fit(Waits(loader=seconds * rank), JitTransform(tune="eager"), **options)[0] for seconds in (0.0, 2.0)]
    Path(sys.argv[1], f"{rank}.json").write_text(json.dumps([report.advice for report in reports]))
