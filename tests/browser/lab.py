"""A real JupyterLab on loopback, and a notebook in it that Chromium drives."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import nbformat
from playwright.sync_api import expect

ROOT = Path(__file__).parents[2]
BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
    "docmanager-extension/plugin": {"autosave": False},
}
expect.set_options(timeout=60_000)


def launch_browser(playwright):
    names = (os.environ.get("BROWSER_PATH", ""), "chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)))
    return playwright.chromium.launch(executable_path=path, args=BROWSER_FLAGS)


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.05)
    return result


class Lab:
    def __init__(self, folder, python=sys.executable, extension=True):
        self.root = folder / "root"
        self.root.mkdir(parents=True)
        self.token = secrets.token_hex(16)
        names = (
            "JUPYTER_CONFIG JUPYTER_DATA JUPYTER_RUNTIME JUPYTERLAB_SETTINGS JUPYTERLAB_WORKSPACES"
        )
        folders = {f"{name}_DIR": folder / name for name in names.split()}
        for name, content in SETTINGS.items():
            _write(
                folders["JUPYTERLAB_SETTINGS_DIR"] / f"@jupyterlab/{name}.jupyterlab-settings",
                content,
            )
        for name, env in {"7": {}, "6": {"PYTHONPATH": str(ROOT / ".envs/ipykernel6")}}.items():
            argv = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
            spec = {"argv": argv, "display_name": "Python 3", "language": "python", "env": env}
            _write(folders["JUPYTER_DATA_DIR"] / f"kernels/ipykernel{name}/kernel.json", spec)
        if not extension:
            disabled = {"disabledExtensions": {"slotviz": True}}
            _write(folders["JUPYTER_CONFIG_DIR"] / "labconfig/page_config.json", disabled)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._log = (folder / "server.log").open("w")
        self._server = subprocess.Popen(
            [
                *(python, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"),
                f"--port={port}",
                "--ServerApp.port_retries=0",
                f"--ServerApp.root_dir={self.root}",
                "--LabApp.expose_app_in_browser=True",
                "--JupyterNotebookApp.expose_app_in_browser=True",
                "--LabApp.news_url=None",
                "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
                "--LabApp.extension_manager=readonly",
            ],
            env={
                **os.environ,
                **{name: str(path) for name, path in folders.items()},
                "IPYTHONDIR": str(folder / "ipython"),
                "JUPYTER_TOKEN": self.token,
                "TF_CPP_MIN_LOG_LEVEL": "3",
            },
            cwd=self.root,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        wait_until(self._is_up)

    def api(self, path, method="GET"):
        headers = {"Authorization": f"token {self.token}"}
        request = urllib.request.Request(f"{self.url}/api/{path}", method=method, headers=headers)
        with urllib.request.urlopen(request, timeout=60) as response:
            return json.loads(response.read() or "null")

    def _is_up(self):
        assert self._server.poll() is None, Path(self._log.name).read_text()
        try:
            return self.api("status")
        except OSError:
            return False

    def write(self, cells, kernel="ipykernel7"):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
        return self.save(notebook, kernel)

    def save(self, notebook, kernel="ipykernel7"):
        """Each notebook gets a folder, which is its kernel's working directory."""
        notebook.metadata.kernelspec = {
            "name": kernel,
            "display_name": "Python 3",
            "language": "python",
        }
        path = self.root / secrets.token_hex(4) / "notebook.ipynb"
        path.parent.mkdir()
        nbformat.write(notebook, path)
        return path

    def end_kernels(self):
        for session in self.api("sessions"):
            self.api(f"sessions/{session['id']}", "DELETE")

    def stop(self):
        self.end_kernels()
        self._server.terminate()
        self._server.wait(60)
        self._log.close()


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def open_page(lab, page, workspace, path=""):
    page.goto(f"{lab.url}/lab/workspaces/{workspace}/tree/{path}?token={lab.token}")
    wait_for_app(page)


def wait_for_app(page):
    page.wait_for_function("window.jupyterapp", timeout=90_000)
    page.evaluate("jupyterapp.restored.then(() => {})")


class Notebook:
    def __init__(self, lab, page, path, kernel=True, in_notebook_7=False):
        self.lab, self.page, self.path, self.folder = lab, page, path, path.parent
        relative = path.relative_to(lab.root).as_posix()
        self._panel = (
            f"[...jupyterapp.shell.widgets('main')].find(w => w.context?.path === '{relative}')"
        )
        if in_notebook_7:
            page.goto(f"{lab.url}/notebooks/{relative}?token={lab.token}")
        else:
            # A tab whose workspace is in use would be sent to another one while it loads.
            open_page(lab, page, secrets.token_hex(4), relative)
        self.wait_ready()
        if kernel:
            self.wait("panel.sessionContext.session?.kernel?.status === 'idle'")
        self.page.evaluate("jupyterapp.shell.collapseLeft()")
        self.view = page.locator(".jp-Notebook .slotviz").first

    def wait_ready(self):
        wait_for_app(self.page)
        self.wait("panel?.context.isReady")

    def wait(self, condition):
        self.page.wait_for_function(
            f"(panel => {condition})({self._panel})", timeout=240_000, polling=100
        )

    def evaluate(self, expression):
        return self.page.evaluate(f"(panel => {expression})({self._panel})")

    def command(self, name, **arguments):
        self.page.evaluate(
            "([name, args]) => void jupyterapp.commands.execute(name, args)", [name, arguments]
        )

    def run_all(self):
        self.command("notebook:run-all-cells")

    def wait_finished(self):
        self.wait(
            "panel.content.widgets.every(c => c.model.type !== 'code' || c.model.executionCount)"
        )

    def saved(self):
        self.evaluate("panel.context.save()")
        return nbformat.read(self.path, 4)

    @property
    def kernel_status(self):
        return self.evaluate("panel.sessionContext.session.kernel.status")
