"""The parts of `slotviz.check`."""
