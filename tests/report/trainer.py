"""A trainer whose config gives each level's score by seed. While a file `hold` exists, it pauses at step 20."""

import json
import math
import random
import sys
import time
from pathlib import Path

config = json.loads(Path(sys.argv[1]).read_text())
level, seed = config["amp_level"], config["seed"]
noise, scores = random.Random(f"{level} {seed}"), config["scores"][level]
for step in range(1, 201):
    print(f"step {step}/200 loss {(0.3 + 2 * math.exp(-step / 30)) * noise.gauss(1, 0.02):.5f}", flush=True)
    while step == 20 and Path("hold").exists():
        time.sleep(0.02)
if scores is None:
    print("Evaluating the last checkpoint")
    for percent in range(100):
        print(f"\r{percent:3}%|{'#' * (percent // 2):50}| {percent}/100 [00:01<00:01, 50.00it/s]", end="")
    sys.exit("\nValueError: this level has no kernel")
print(f"eval accuracy {scores[min(seed, len(scores) - 1)] + noise.gauss(0, 0.0002):.5f}")
