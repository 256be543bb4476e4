"""Stands in for `autotune run`: one trial, held until the test releases it. Its arguments: FOLDER ENGINE."""

import sys
from pathlib import Path

from autotune.engines import open_engine
from tests.engines.bench import Bench

try:
    with open_engine(sys.argv[2], resources={"NPU": 8, "GPU": 1}) as engine:
        bench = Bench(engine, Path(sys.argv[1]))
        print(bench.outcome(bench.start("held", "stubborn", NPU=2)).ending.value)
except KeyboardInterrupt:
    sys.exit(130)
