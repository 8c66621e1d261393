"""Time of a PyTorch loop while watched, as a ratio to the plain loop, on a GPU if there is one.

All arms train one model in one process, so that none is quicker by the luck of its memory. They
take short turns in random order, and slotviz's hooks are in place only during its own. The control
is plain too, and shows the noise. The floor does what any such tool must: it has two empty hooks on
the optimizer, and keeps the loss's value. Each arm has a ratio of wall time, and one of the CPU
time of Python's threads, which include the view's and TensorBoard's writer.
"""

import argparse
import itertools
import tempfile
import threading
import time

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.tensorboard import SummaryWriter

import slotviz
from benchmarks.client import Client
from benchmarks.intervals import BLOCKS, ratio
from slotviz.sources.torch.switchboard import SWITCHBOARD

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODELS = "MLP", "CNN", "transformer"
ARMS = "plain", "control", "floor", "open view", "TensorBoard"
STEPS_PER_TURN, PEER_STRIDE, HISTOGRAM_INTERVAL = 4, 4, 100
HOOKS = register_optimizer_step_pre_hook, register_optimizer_step_post_hook


class AdamClient(Client):
    """It asks for Adam's second moment by PyTorch's name."""

    def _requests(self, state):
        requests = super()._requests(state)
        for _, request in requests.values():
            if "quantity" in request:
                request["quantity"] = "exp_avg_sq"
        return requests


def clocks():
    threads = (time.pthread_getcpuclockid(each.ident) for each in threading.enumerate())
    return np.array([time.perf_counter(), sum(map(time.clock_gettime, threads))])


def build(name):
    """A model and a batch, sized for a step of a little over 10 ms."""
    is_large = DEVICE != "cpu"
    if name == "MLP":
        width, rows = (4096, 3072) if is_large else (1024, 64)
        layers = nn.Linear(784, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
        return nn.Sequential(*layers, nn.Linear(width, 10)), torch.randn(rows, 784)
    if name == "CNN":
        widths, rows = ((3, 128, 256, 512), 3072) if is_large else ((3, 16, 32, 64), 96)
        blocks = [
            layer
            for before, after in itertools.pairwise(widths)
            for layer in (nn.Conv2d(before, after, 3, 2), nn.BatchNorm2d(after), nn.ReLU())
        ]
        top = nn.Flatten(), nn.Linear(9 * widths[-1], 10)
        return nn.Sequential(*blocks, *top), torch.randn(rows, 3, 32, 32)
    width, depth, rows = (512, 6, 64) if is_large else (64, 2, 16)
    blocks = [
        nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True) for _ in range(depth)
    ]
    model = nn.Sequential(nn.Embedding(2000, width), *blocks, nn.Linear(width, 10))
    return model, torch.randint(2000, (rows, 32))


def log_to_tensorboard(writer, step, model, optimizer, loss):
    """The loss, the rate and the gradients' norms, and at intervals the weights and slots."""
    names, parameters = zip(*model.named_parameters(), strict=True)
    norms = torch.stack([each.grad.norm() for each in parameters])
    scalars = {"loss": loss.item(), "rate": optimizer.param_groups[0]["lr"]}
    scalars |= {"norm": norms.norm().item(), **dict(zip(names, norms.tolist(), strict=True))}
    for name, value in scalars.items():
        writer.add_scalar(name, value, step)
    if step % HISTOGRAM_INTERVAL == HISTOGRAM_INTERVAL // 2:
        for name, each in zip(names, parameters, strict=True):
            writer.add_histogram(f"{name}/weight", each, step)
            for slot in ("exp_avg", "exp_avg_sq"):
                writer.add_histogram(f"{name}/{slot}", optimizer.state[each][slot], step)


def measure(name, seconds, writer):
    torch.manual_seed(0)
    model, x = (each.to(DEVICE) for each in build(name))
    y, logged = torch.randn_like(model(x)), itertools.count()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-4, total_steps=10**6)
    start = scheduler.state_dict()
    # The other arms' steps would look like a second moment that falls too fast.
    run, watched = slotviz.watch(model, optimizer, mute=["state-reset", "step-size"]), 0.0
    client, pacer = AdamClient(run, lambda: watched), run._engine.pacer
    SWITCHBOARD.leave(run._tracker)

    def turn(arm):
        if turns:  # Or slotviz would see the schedule leap at each turn, and plan it anew.
            scheduler.last_epoch = len(turns) * STEPS_PER_TURN - 1
            scheduler.step()
        else:
            scheduler.load_state_dict(start)
        if arm == "open view":
            SWITCHBOARD.join(run._tracker)
            pacer.stop_clock()
            pacer.call_started(time.perf_counter())
        hooks = [register(lambda *_: None) for register in HOOKS if arm == "floor"]
        losses, started = [], clocks()
        for _ in range(STEPS_PER_TURN):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x), y)
            loss.backward()
            if hooks:
                losses.append(loss.item() if DEVICE == "cpu" else loss.detach().clone())
            optimizer.step()
            if arm == "TensorBoard":
                log_to_tensorboard(writer, next(logged), model, optimizer, loss)
            scheduler.step()
        client.settle()  # Or its work would fall into another arm's turn.
        if arm == "TensorBoard":
            writer.flush()
        torch.get_device_module(DEVICE).synchronize()
        took = clocks() - started
        for each in hooks:
            each.remove()
        if arm == "open view":
            SWITCHBOARD.leave(run._tracker)
        return took

    turns, order, end = [], np.random.default_rng(0), time.perf_counter() + seconds
    while time.perf_counter() < end or len(turns) < 1.1 * BLOCKS * PEER_STRIDE:
        arms = ARMS if len(turns) % PEER_STRIDE == 0 else ARMS[:-1]
        turns.append({str(arm): turn(arm) for arm in order.permutation(arms)})
        watched += turns[-1]["open view"][0]
    kept = turns[len(turns) // 20 :]  # The first twentieth is a warm-up.
    absent = np.full(2, np.nan)
    plain, *others = (np.array([each.get(arm, absent) for each in kept]).T for arm in ARMS)
    size = sum(each.numel() for each in model.parameters())
    norms = len(run.series["grad_norm"].values) / len(run.learning_rate.values)
    cells = [f"{name}, {size:,} weights", f"{1000 * plain[0].mean() / STEPS_PER_TURN:.1f} ms"]
    cells += [", CPU ".join(map(ratio, zip(each, plain, strict=True))) for each in others]
    cells += [f"{len(run.frames)} in {watched:.0f} s", f"{100 * norms:.0f} %"]
    run.detach()
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--seconds", type=float, default=34, help="for each model")
    options = parser.parse_args()
    heads = ["Model", "Step", "Control", "Floor", "Open view", "TensorBoard"]
    heads += ["Frames", "Updates with norms"]
    print(f"| {' | '.join(heads)} |\n|{'---|' * len(heads)}")
    with tempfile.TemporaryDirectory() as folder, SummaryWriter(folder) as writer:
        for name in options.models:
            print(measure(name, options.seconds, writer), flush=True)


if __name__ == "__main__":
    main()
