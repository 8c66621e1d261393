"""See an optimizer's slots and learning rate, live. Only the names listed here are public."""

from typing import TYPE_CHECKING, Any

from slotviz.diffs import diff
from slotviz.errors import SlotvizError
from slotviz.snapshots import slots, snapshot
from slotviz.watching import current, tap, watch

if TYPE_CHECKING:
    from slotviz.callback import Callback

__version__ = "0.1.0"
__all__ = ["Callback", "SlotvizError", "current", "diff", "slots", "snapshot", "tap", "watch"]


def __getattr__(name: str) -> Any:
    if name == "Callback":  # It subclasses Keras', and `import slotviz` imports no framework.
        try:
            from slotviz.callback import Callback
        except ModuleNotFoundError as error:
            raise SlotvizError(
                f"slotviz.Callback needs Keras ({error}): pip install tensorflow"
            ) from None
        return Callback
    raise AttributeError(f"module 'slotviz' has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext slotviz`."""
    from slotviz.magics import register

    register(shell)
