"""Does `autotune probe` put the culprit first? `python -m benchmarks.probe.unedited [--fp32] [PART OF A NAME]`

Each script in `fragile/` names its culprit in its first line. With `--fp32` the script runs in fp32, and the probe has
to predict the fault.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPTS = sorted(Path(__file__).with_name("fragile").glob("*.py"))


def suspects(*command: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        probe = [sys.executable, "-m", "autotune", "probe", "--json", "--", sys.executable, *command]
        done = subprocess.run(probe, capture_output=True, text=True, cwd=folder, check=False)
    if done.returncode > 1:
        sys.exit(done.stderr)
    return [suspect["module"] for suspect in json.loads(done.stdout)["suspects"]]


def main(*arguments: str) -> None:
    flags = [argument for argument in arguments if argument == "--fp32"]
    wanted = next((argument for argument in arguments if argument not in flags), "")
    scripts, found = [script for script in SCRIPTS if wanted in script.name], 0
    print("| Script | Culprit | Suspects |\n| --- | --- | --- |")
    for script in scripts:
        (culprit,) = re.findall(r"Culprit: `(.+?)`", script.read_text())
        named = suspects(str(script), *flags)
        found += named[:1] == [culprit]
        print(f"| {script.stem} | {culprit} | {', '.join(named)} |", flush=True)
    print(f"\nThe culprit comes first for {found} of {len(scripts)} scripts.")


if __name__ == "__main__":
    main(*sys.argv[1:])
