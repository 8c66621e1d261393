"""Training jobs in processes of their own. See jobs.py."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np

from tests.browser.lab import wait_until


class Job:
    def __init__(self, process, path):
        self.process, self.path = process, path

    def notes(self):
        """The time and the loss of each update so far, as two arrays."""
        file = Path(f"{self.path}.txt")
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return np.array([line.split() for line in lines], float).reshape(-1, 2).T

    def log(self):
        file = Path(f"{self.path}.log")
        return file.read_text() if file.exists() else ""

    def wait_for_steps(self, more):
        start = len(self.notes()[0])
        wait_until(lambda: len(self.notes()[0]) >= start + more, timeout=200)

    def is_alive(self):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.process, 0)
            return True
        return False

    def kill(self):
        os.kill(self.process, signal.SIGKILL)
        wait_until(lambda: not self.is_alive())

    def finish(self):
        Path(f"{self.path}.stop").touch()
        wait_until(lambda: not self.is_alive())


class Launcher:
    def __init__(self):
        self._lock = threading.Lock()
        self._server = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("jobs.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def start(self, path, **options):
        with self._lock:
            print(json.dumps({"path": str(path), **options}), file=self._server.stdin, flush=True)
            return Job(int(self._server.stdout.readline()), path)

    def close(self):
        os.killpg(self._server.pid, signal.SIGKILL)
        self._server.communicate()
