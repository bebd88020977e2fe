"""Prints each lower bound in pyproject.toml as a pin, for `make test-oldest`."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
for requirement in project["dependencies"] + extras:
    if bound := re.match(r"([\w-]+)>=([\w.]+)", requirement):
        print(f"{bound[1]}=={bound[2]}")
