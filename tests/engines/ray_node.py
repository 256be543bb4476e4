"""One node of a test cluster, on loopback: RayParams as JSON. It prints its address, and ends with its input."""

import json
import logging
import os
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.resource_isolation_config import ResourceIsolationConfig


class QuietNode(Node):
    def start_api_server(self, **_):
        """That process would ask cloud metadata addresses where it is."""


logging.getLogger("ray._private.accelerators.npu").disabled = True  # a traceback for want of CANN
params = RayParams(
    node_ip_address="127.0.0.1",
    num_cpus=0,
    object_store_memory=80 * 2**20,
    include_log_monitor=False,
    no_monitor=True,
    resource_isolation_config=ResourceIsolationConfig(enable_resource_isolation=False),
    **json.loads(sys.argv[1]),
)
node = QuietNode(params, head=params.gcs_address is None, shutdown_at_exit=False)
print(node.address, flush=True)
sys.stdin.read()
os._exit(0)  # the kernel then kills its Ray
