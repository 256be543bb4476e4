"""Runs the script that it is given. MindSpore's summary writer, which would take a whole core, sleeps between polls."""

import runpy
import sys
import time
from pathlib import Path

from mindspore.train.summary._writer_pool import WriterPool


def check_after_a_pause(pool, check=WriterPool._check_heartbeat):
    time.sleep(0.02)
    return check(pool)


WriterPool._check_heartbeat = check_after_a_pause
del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
runpy.run_path(sys.argv[0], run_name="__main__")
