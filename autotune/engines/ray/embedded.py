"""A one-node Ray on loopback."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ray._private.node import Node as RayNode
from ray._private.parameter import RayParams
from ray._private.resource_isolation_config import ResourceIsolationConfig

from autotune.engines.devices import Node

_LEAST_OBJECT_STORE = 80 * 2**20  # only small messages pass through Ray
_SETTINGS: dict[str, Any] = {
    "enable_worker_prestart": False,  # else one idle worker for each of a server's 192 cores
    "prestart_worker_first_driver": False,
    "memory_monitor_refresh_ms": 0,  # it would kill the watcher of a trainer that fills the machine's memory
    "health_check_failure_threshold": 2**30,  # a busy machine is not a dead one; the broker watches the processes
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,  # nobody reads them, and a study runs for days
}


class EmbeddedRay(RayNode):
    """Start it from the main thread: the kernel kills its processes when the thread that started them ends."""

    def __init__(self, machine: Node, folder: Path) -> None:
        others = {name: amount for name, amount in machine.resources.items() if name not in ("CPU", "GPU")}
        params = RayParams(
            node_ip_address="127.0.0.1",
            num_cpus=int(machine.resources.get("CPU", 0)),
            num_gpus=int(machine.resources.get("GPU", 0)),
            resources={"NPU": 0, "TPU": 0, **others},  # if Ray found a TPU, it would ask a metadata server about it
            temp_dir=str(folder),
            session_name="session",
            object_store_memory=_LEAST_OBJECT_STORE,
            include_dashboard=False,
            include_log_monitor=False,  # type: ignore[arg-type]
            no_monitor=True,
            resource_isolation_config=ResourceIsolationConfig(enable_resource_isolation=False),
            _system_config=dict(_SETTINGS),
        )
        super().__init__(params, head=True, shutdown_at_exit=False, ray_init_cluster=True)

    def start_api_server(self, **_: object) -> None:
        """Even without a dashboard this process would run, only to ask three cloud metadata addresses where it is."""
