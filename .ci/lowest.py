"""Prints the project's dependencies, and those of its tests, pinned to their lower bounds."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["test"]:
    bound = re.fullmatch(r"(.+)>=([\d.]+)(,<[\d.]+)?", requirement)
    if not bound:
        raise SystemExit(f"{requirement} has no lower bound to test")
    print(f"{bound[1]}=={bound[2]}")
