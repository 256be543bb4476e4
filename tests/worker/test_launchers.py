"""The real msrun, torchrun and mpirun, with two ranks on CPU. Each listens in a network of its own."""

import sys

import pytest

from autotune.core.spec import Request
from autotune.core.trial import Ending, Fault
from tests.worker.support import changed, living, path_with_our_python, ranks, run, spec_for, working_in

pytestmark = pytest.mark.xdist_group("launchers")

OWN_NETWORK = ("unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
MSRUN = ("msrun", "--worker_num={devices}", "--local_worker_num={devices}", "--master_port={port}", "--log_dir={out}")
LAUNCHERS = {
    "msrun": (*MSRUN, "--join=True"),
    "torchrun": ("torchrun", "--nproc-per-node={devices}", "--master-addr={master_addr}", "--master-port={port}"),
    "mpirun": (
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "-n",
        "{devices}",
        sys.executable,
    ),
}
RANK = """
if os.environ.get("MS_ROLE") == "MS_SCHED":
    sys.exit()
rank = int(next(filter(None, map(os.environ.get, ("OMPI_COMM_WORLD_RANK", "LOCAL_RANK", "RANK_ID")))))
assert os.environ["ASCEND_RT_VISIBLE_DEVICES"] == "4,5"
os.makedirs("pids", exist_ok=True)
open(f"pids/{os.getpid()}", "w").close()
while len(os.listdir("pids")) < 2:
    time.sleep(0.01)
"""


def launch(folder, launcher, code, **fields):
    spec = spec_for(folder, RANK, code, request=Request({"NPU": 2}), env={"PATH": path_with_our_python()}, **fields)
    outcome = run(changed(spec, argv=(*OWN_NETWORK, *launcher, spec.launch.argv[-1])), cards=(5, 4))
    assert len(ranks(folder)) == 2, outcome.log_tail
    assert living(ranks(folder)) == working_in(folder) == []
    return outcome


@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_diverging_job_is_stopped_with_all_its_ranks(tmp_path, name):
    code = """
        import signal
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for step in range(1, 15):
            sys.stdout.write(f"step {step} loss nan\\n")
        time.sleep(300)
    """
    assert launch(tmp_path, LAUNCHERS[name], code).ending is Ending.DIVERGED


@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_killed_rank_is_no_fault_of_the_recipe(tmp_path, name):
    outcome = launch(tmp_path, LAUNCHERS[name], "os.kill(os.getpid(), 9) if rank else time.sleep(300)")
    assert (outcome.ending, outcome.fault) == (Ending.INFRASTRUCTURE, Fault.LOST), outcome.log_tail


def test_msrun_without_join_is_awaited_and_read_from_its_files(tmp_path):
    outcome = launch(tmp_path, MSRUN, "rank and train(pause=0.1)", wait_for_all=True, log_files=("{out}/worker_*.log",))
    assert (outcome.ending, outcome.metric) == (Ending.FINISHED, 0.9)
