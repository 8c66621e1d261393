"""Time and peak memory to open, and to compare, a 2 GB checkpoint of 32 tensors."""

import subprocess
import sys
import tempfile

WRITE = """
import keras, tensorflow as tf
layers = [keras.layers.Dense(4000, use_bias=False, kernel_initializer="ones") for _ in range(32)]
model = keras.Sequential([keras.Input((4000,)), *layers])
model.save("big.keras")
tf.train.Checkpoint(model=model).write("big")
"""
# The peak is the process's own, from Linux. The framework's import is left out of both figures.
MEASURE = """
import re, time
{imports}
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1000
before, started = peak(), time.perf_counter()
import slotviz
{action}
print(f"{{time.perf_counter() - started:.2f}} s, {{peak() - before:.0f}} MB")
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:

        def run(code: str) -> str:
            command = [sys.executable, "-c", code]
            return subprocess.run(
                command, cwd=folder, capture_output=True, text=True, check=True
            ).stdout.strip()

        run(WRITE)
        print("| Format | Open | Compare with itself |\n|---|---|---|")
        for label, path, imports in (
            ("`.keras`", "big.keras", ""),
            ("TensorFlow", "big", "import tensorflow"),
        ):
            actions = f"slotviz.snapshot({path!r})", f"assert slotviz.diff({path!r}, {path!r}).same"
            cells = [run(MEASURE.format(imports=imports, action=action)) for action in actions]
            print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
