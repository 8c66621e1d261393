"""The view as an ipywidget. Its comm also carries the JupyterLab extension's messages."""

from importlib.resources import files

import anywidget
import traitlets

from slotviz.errors import SlotvizError


def view_script(name: str) -> str:
    script = files("slotviz") / "static" / name
    if not script.is_file():
        raise SlotvizError("The view has not been built. Run `make build` in the slotviz folder.")
    return script.read_text("utf-8")


class ViewWidget(anywidget.AnyWidget):
    _esm = view_script("widget.js")
    output = traitlets.Dict().tag(sync=True)
