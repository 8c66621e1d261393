"""`start_cluster.py FOLDER ROLE,ROLE SCRIPT ...` runs a script once for each role, on loopback."""

import contextlib
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


def main(folder, roles, *command):
    if not any(name.startswith(("eth", "en", "wl")) for _, name in socket.if_nameindex()):
        # In a new network, loopback starts switched off.
        with contextlib.suppress(OSError), socket.socket() as control:
            fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    roles, processes = roles.split(","), []
    cluster = {roles[0]: free_addresses(len(roles))}
    try:
        for index, role in enumerate(roles):
            config = json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})
            with Path(folder, f"{index}.log").open("w") as log:
                env = os.environ | {"TF_CONFIG": config}
                processes.append(
                    subprocess.Popen([sys.executable, *command], env=env, stdout=log, stderr=log)
                )
        return max(abs(process.wait(200)) for process in processes)
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
