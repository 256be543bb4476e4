"""CPU seconds, memory and size for timm's and mindcv's ResNets, at 224 pixels. Needs what `public` needs.

python -m benchmarks.compare.speed [--mindcv CHECKOUT] [--batch N] [NAME]
"""

import argparse
import resource
import sys
import time
from contextlib import closing
from functools import partial

from benchmarks.compare import public
from benchmarks.compare.in_process import Comparing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mindcv", help="a checkout of mindspore-lab/mindcv, or a folder that it is installed in")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("name", nargs="?", default="resnet50")
    options = parser.parse_args()
    sys.path[:0] = filter(None, [options.mindcv])
    with closing(Comparing()) as comparing:
        times = [time.process_time()]
        recording = comparing.record(partial(public.reference, "timm", options.name, 224, options.batch))
        times.append(time.process_time())
        found = comparing.compare(recording, partial(public.port, options.name, 224, options.batch))
        times.append(time.process_time())
        print(*found.lines(), sep="\n")
        print(f"importing both frameworks {times[0]:.0f} s, record {times[1] - times[0]:.0f} s", end=", ")
        print(f"compare {times[2] - times[1]:.0f} s, file {recording.stat().st_size >> 20} MiB", end=", ")
        print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")


if __name__ == "__main__":
    main()
