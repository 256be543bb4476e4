"""Print a pin for the oldest version of each dependency that pyproject.toml allows."""

import re
from pathlib import Path

project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
dependencies = re.search(r"^dependencies = \[$(.*?)^\]$", project, re.MULTILINE | re.DOTALL)[1]
print(*(f"{name}=={floor}" for name, floor in re.findall(r'"([\w-]+)>=([\d.]+)', dependencies)))
