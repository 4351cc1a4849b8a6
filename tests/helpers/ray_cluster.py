"""A real Ray cluster of one node that keeps to loopback. It prints its address, and runs until standard input ends.

`ray start --include-dashboard=false` would not do. It still starts the dashboard's process, which asks the clouds'
metadata addresses where it is and reports that reporting is off. So this node starts no such process.
"""

import os
import secrets
import sys

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system: be 127.0.0.1, and don't look for a route outwards.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


def main(folder):
    """It must be started with `ENVIRONMENT`, as must whatever joins it."""
    assert ENVIRONMENT.keys() <= os.environ.keys()
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class QuietNode(Node):
        def start_api_server(self, **options):
            pass

    parameters = RayParams(
        node_ip_address="127.0.0.1",
        num_cpus=1,
        num_gpus=0,
        resources={"TPU": 0},  # A node with TPUs asks a metadata address about them.
        object_store_memory=80 << 20,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        temp_dir=folder,
    )
    node = QuietNode(parameters, head=True)
    print(node.gcs_address, flush=True)
    sys.stdin.read()
    node.kill_all_processes(check_alive=False, wait=True)


if __name__ == "__main__":
    main(sys.argv[1])
