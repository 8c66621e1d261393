"""Slots, frames and derived quantities, against `optimizer.state` and NumPy."""

import copy
import re
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim

import slotviz
from slotviz.core.layout import Axes, layout_of
from slotviz.numerics.summary import summarize
from slotviz.sources.torch.on_device import OnDevice
from tests.pytorch.loops import X, array, by_path, loss_at, mlp, the, train, warnings_of

BUILT_IN = {
    name: kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
}
# Those whose gradient and rate follow from two states.
DERIVED = {
    "SGD": partial(optim.SGD, lr=0.1),
    "SGD momentum": partial(optim.SGD, lr=0.05, momentum=0.9),
    "SGD nesterov decay": partial(
        optim.SGD, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.1
    ),
    "Adam": partial(optim.Adam, lr=0.01, eps=1e-2),
    "Adam foreach amsgrad": partial(optim.Adam, lr=0.01, amsgrad=True, foreach=True),
    "Adam decay maximize": partial(optim.Adam, lr=0.01, weight_decay=0.1, maximize=True),
    "AdamW fused": partial(optim.AdamW, lr=0.01, weight_decay=0.1, fused=True),
    "NAdam": partial(optim.NAdam, lr=0.01),
    "Adamax": partial(optim.Adamax, lr=0.01),
    "RMSprop centred": partial(optim.RMSprop, lr=0.01, centered=True, eps=1e-2),
    "Adagrad": partial(optim.Adagrad, lr=0.1, initial_accumulator_value=0.1),
    "Adadelta": partial(optim.Adadelta, eps=1e-4),
}


def assert_slots_match(model, optimizer, run=None):
    slots = slotviz.slots(model, optimizer)
    assert list(slots) == list(by_path(model))
    for path, parameter in by_path(model).items():
        state = optimizer.state.get(parameter, {})
        assert list(slots[path]) == list(slots[parameter]) == list(state)
        for name, value in {**state, "weight": parameter}.items():
            expected = array(value)
            if name != "weight":
                np.testing.assert_array_equal(slots[path][name], expected)
            if run and name != "step":
                stats = {key: each[-1] for key, each in run.stats(parameter, name).items()}
                assert (stats["min"], stats["max"]) == (expected.min(), expected.max())
                assert stats["rms"] == pytest.approx(np.sqrt(np.mean(expected**2)), rel=1e-5)


@pytest.mark.parametrize("name", sorted(BUILT_IN.keys() - {"LBFGS", "SparseAdam"}))
def test_every_built_in_optimizer_shows_its_own_slots(name):
    model = mlp(bias=name != "Muon")
    options = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.5, "centered": True}}
    optimizer = BUILT_IN[name](model.parameters(), **options.get(name, {}))
    run = slotviz.watch(model, optimizer, every=2)
    train(model, optimizer, 4)
    assert run.frames == [0, 2, 4]
    assert_slots_match(model, optimizer, run)
    slots = run._engine.state.catalog.by_path["hidden/weight"].quantities[1:]
    assert slots
    assert not [each.name for each in slots if "custom" in each.meaning.text]
    is_rescaled = name in ("ASGD", "Rprop", "Adafactor")
    assert run.learning_rate.source == ("reported" if is_rescaled else "applied")
    assert run.learning_rate.values.tolist() == [optimizer.defaults["lr"]] * 4


@pytest.mark.parametrize("name", DERIVED)
def test_the_derived_gradient_and_update_are_those_of_the_step(name):
    model = mlp()
    optimizer, weight = DERIVED[name](model.parameters()), model.hidden.weight
    run, seen = slotviz.watch(model, optimizer, every=1), []
    train(
        model, optimizer, 3, before_step=lambda _: seen.append((array(weight), array(weight.grad)))
    )
    before, gradient = seen[-1]
    for quantity, expected in (("gradient", gradient), ("update", array(weight) - before)):
        stats = run.stats(weight, f"derived/{quantity}")
        assert stats["step"][-1] == 3
        found = [stats[key][-1] for key in ("min", "max")]
        np.testing.assert_allclose(found, [expected.min(), expected.max()], rtol=2e-3)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_adams_effective_rate_has_epsilon_after_the_bias_correction(amsgrad):
    model = mlp()
    optimizer = optim.Adam(model.parameters(), 0.01, (0.9, 0.9), eps=0.05, amsgrad=amsgrad)
    run, weight, seen = slotviz.watch(model, optimizer, every=1), model.hidden.weight, []
    train(model, optimizer, 5, before_step=lambda _: seen.append(array(weight)))
    mean = array(optimizer.state[weight]["exp_avg"]) / (1 - 0.9**5)
    rates = ((seen[-1] - array(weight)) / mean)[abs(mean) > 1e-3]  # What the step itself shows.
    assert run.stats(weight, "derived/rate")["min"][-1] == pytest.approx(rates.min(), rel=1e-2)


def test_sparse_gradients():
    model = nn.Embedding(50, 4, sparse=True)
    optimizer = optim.SparseAdam(model.parameters())
    run = slotviz.watch(model, optimizer, every=1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.tensor([1, 1, 7])).sum().backward()
        optimizer.step()
    assert_slots_match(model, optimizer, run)
    np.testing.assert_allclose(run.series["grad_norm"].values, [np.sqrt(4 * 4 + 4)] * 3, 1e-6)
    assert model.weight.grad.is_sparse


def test_lbfgs_makes_one_update_of_many_closures_and_its_state_is_nobodys():
    model, firsts = mlp(), []
    optimizer = optim.LBFGS(model.parameters(), 0.5, max_iter=4)
    run = slotviz.watch(model, optimizer, every=1)

    def closure():
        optimizer.zero_grad()
        loss = loss_at(model, 0)
        loss.backward()
        return loss

    firsts = [optimizer.step(closure).item(), optimizer.step(closure=closure).item()]
    assert run.series["loss"].values.tolist() == firsts
    slots, state = slotviz.slots(model, optimizer), optimizer.state[model.hidden.weight]
    assert not slots["hidden/weight"]
    np.testing.assert_array_equal(slots.state["d"], array(state["d"]))
    np.testing.assert_array_equal(slots.state["old_dirs/1"], array(state["old_dirs"][1]))


class Custom(optim.Optimizer):
    """It puts new tensors into its state at each step, and keeps some outside it."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.peaks, self.loose = {}, [torch.ones(2)]

    @torch.no_grad()
    def step(self, closure=None):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for group in self.param_groups:
            for each in group["params"]:
                state = self.state[each]
                state["trace"] = 0.5 * state.get("trace", 0) + each.grad.sign()
                state["factors"] = [each.grad.sum(0), each.grad.sum(-1)]
                self.peaks[each] = each.grad.abs()
                each -= slotviz.tap("rate", group["lr"] * 2, each) * state["trace"]


def test_a_custom_optimizers_state_goes_by_identity_whatever_its_order():
    model = mlp()
    optimizer = Custom(list(model.parameters())[::-1])
    slotviz.describe(Custom, "trace", "Decaying sum of signs.")
    run = slotviz.watch(model, optimizer, every=1)
    train(model, optimizer, 3)
    slots, weight = slotviz.slots(model, optimizer), model.out.weight
    state = optimizer.state[weight]
    expected = {"trace": state["trace"], "factors/1": state["factors"][1]}
    for name, value in {**expected, "peaks": optimizer.peaks[weight]}.items():
        np.testing.assert_array_equal(slots["out/weight"][name], array(value))
        assert run.stats(weight, name)["max"][-1] == array(value).max()
    assert slots.state["calls"] == 3
    assert list(slots.state) == ["calls", "loose/0"]
    assert "Decaying sum of signs." in repr(slots)
    tapped = run.series["rate", weight]
    assert (tapped.steps.tolist(), tapped.values.tolist()) == ([0, 1, 2], [0.02] * 3)


def test_a_subclass_that_calls_its_base_is_counted_once_and_inherits_no_formula():
    class Halved(optim.Adam):
        def step(self, closure=None):
            for each in self.param_groups[0]["params"]:
                each.grad /= 2
            return super().step(closure)

    model = mlp()
    optim.Adam(model.parameters())  # From now on the base's step has hooks too.
    optimizer = Halved(model.parameters())
    run = slotviz.watch(model, optimizer, every=1)
    train(model, optimizer, 3)
    assert run.learning_rate.steps.tolist() == [0, 1, 2]
    with pytest.raises(slotviz.SlotvizError, match="derived/update"):
        run.stats("out/weight", "derived/rate")


def test_a_wrapper_shows_its_own_state_beside_the_inner_optimizers():
    class Lookahead(optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups = inner, inner.param_groups
            self.state = {p: {"slow": p.detach().clone()} for p in inner.param_groups[0]["params"]}
            self.zero_grad = inner.zero_grad

        def step(self):
            self.inner.step()

    model = mlp()
    start, optimizer = array(model.out.bias), Lookahead(optim.Adam(model.parameters()))
    run = slotviz.watch(model, optimizer, every=1)
    train(model, optimizer, 2)
    assert list(slotviz.slots(model)["out/bias"]) == ["slow", "step", "exp_avg", "exp_avg_sq"]
    assert run.stats("out/bias", "slow")["max"].tolist() == [start.max()] * 3


def test_tied_frozen_and_grouped_parameters():
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.Linear(6, 3))
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    head, body = list(model[3].parameters()), list(model[:3].parameters())
    optimizer = optim.AdamW([{"params": head}, {"params": body, "betas": (0.5, 0.9)}])
    run = slotviz.watch(model, optimizer, every=1)
    train(model, optimizer, 3)
    assert_slots_match(model, optimizer, run)
    variables = run._engine.state.catalog.by_path
    assert variables["0/weight"].shared_with == ("2/weight",)
    assert variables["2/bias"].frozen
    assert run.stats("1/running_var", "weight")["max"][-1] == array(model[1].running_var).max()
    assert ("betas (group 1)", "(0.5, 0.9)") in run._engine.state.optimizers[0].hyperparameters
    expected = abs(array(model[0].weight.grad)).max()
    stats = run.stats("0/weight", "derived/gradient")
    assert max(-stats["min"][-1], stats["max"][-1]) == pytest.approx(expected, rel=1e-3)


def test_bfloat16_is_read_exactly_and_can_be_written():
    model = mlp().bfloat16()
    optimizer = optim.Adam(model.parameters())
    run = slotviz.watch(model, optimizer, every=1)
    train(model, optimizer, 3)
    assert_slots_match(model, optimizer, run)
    assert "torch.autocast" in the(run, "precision").advice
    run.set_slot("out/bias", "exp_avg", 0.5)
    slot = optimizer.state[model.out.bias]["exp_avg"]
    assert (slot.dtype, slot.tolist()) == (torch.bfloat16, [0.5] * 3)


def test_axes_are_named_for_pytorchs_layouts():
    layers = {
        "linear": nn.Linear(2, 3),
        "conv": nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last),
        "up": nn.ConvTranspose2d(8, 4, 2),
        "table": nn.Embedding(9, 2),
        "lstm": nn.LSTM(2, 3),
    }
    model = nn.ModuleDict(layers)
    run = slotviz.watch(model, optim.SGD(model.parameters()))
    expected = {
        "linear/weight": ("unit", "input"),
        "conv/weight": ("filter", "input channel"),
        "up/weight": ("input channel", "filter"),
        "table/weight": ("token", "dimension"),
        "lstm/weight_hh_l0": ("gate unit", "state"),
    }
    for path, names in expected.items():
        layout = run._engine.state.catalog.quantities[path, "weight"].layout
        assert (layout.row_name, layout.column_name) == names
    (picture,) = [t.z for t in run.figure("heatmap", "conv/weight").data if t.type == "heatmap"]
    np.testing.assert_allclose(picture, array(model.conv.weight).reshape(8, 36), 1e-6)


def test_a_lazy_module_and_a_resized_layer_appear_as_they_are():
    model = nn.Sequential(nn.LazyLinear(3))
    optimizer = optim.Adam(model.parameters())
    run = slotviz.watch(model, optimizer, every=1)
    train(model, optimizer, 2)
    assert_slots_match(model, optimizer, run)
    model[0].weight.data.resize_(30, 6)  # `numpy()` would have made this fail.
    model[0].weight.data = torch.ones(4, 6)
    run.detach()


def test_set_slot_changes_the_next_update_as_a_write_of_ones_own_does():
    model = mlp()
    twin = copy.deepcopy(model)
    ours, theirs = optim.Adam(model.parameters()), optim.Adam(twin.parameters())
    run = slotviz.watch(model, ours)
    train(model, ours, 2), train(twin, theirs, 2)
    run.set_slot(model.out.bias, "exp_avg", torch.tensor([1.0, 2, 3]))
    theirs.state[twin.out.bias]["exp_avg"].copy_(torch.tensor([1.0, 2, 3]))
    assert train(model, ours, 3) == train(twin, theirs, 3)
    assert not warnings_of(run)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("shape", [(301, 257), (70, 65, 3, 3), (40_001,)])
@pytest.mark.parametrize("is_sound", [True, False])
def test_reducing_on_the_device_agrees_with_numpy(dtype, shape, is_sound, monkeypatch):
    monkeypatch.setattr("slotviz.sources.torch.on_device._BAND_ELEMENTS", 10_000)
    tensor = torch.randn(shape).to(dtype)
    tensor.view(-1)[5:900] = 0
    if not is_sound:
        tensor.view(-1)[[3, 20_000, 40_000]] = torch.tensor([np.nan, np.inf, -np.inf]).to(dtype)
    layout = layout_of(shape, Axes(("filter", "input channel", "y", "x")[: len(shape)], rows=1))
    remote = OnDevice(tensor, layout)
    values = array(tensor).astype(remote.dtype)
    found, expected = summarize(remote, layout, 400), summarize(values, layout, 400)
    np.testing.assert_allclose(found.stats, expected.stats, 1e-5)
    for plane in ("low", "high", "flags"):
        np.testing.assert_array_equal(getattr(found.tile, plane), getattr(expected.tile, plane))
    if is_sound and len(shape) > 1:
        np.testing.assert_array_equal(
            remote.columns(True), abs(values).reshape(shape[0], -1).max(1)
        )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda m, o: slotviz.watch(o, m), "The model comes first"),
        (lambda m, o: slotviz.watch(m, "adam"), "is not a torch.optim.Optimizer"),
        (lambda m, o: slotviz.watch(m, optim.lr_scheduler.StepLR(o, 1)), "not its scheduler"),
        (lambda m, o: slotviz.watch([m, m], o), "torch.nn.ModuleDict"),
        (lambda m, o: slotviz.watch(m, o, layers="dense"), "matches no variable"),
        (lambda m, o: slotviz.watch(m, o, session=object()), "Leave it out"),
        (lambda m, o: slotviz.slots(m), "does not know its optimizer"),
        (lambda m, o: slotviz.watch(m, o).log(loss=X), "shape (8, 16, 6)"),
        (lambda m, o: slotviz.watch(m, o).explain(0), "PyTorch loop cannot be replayed"),
        (lambda m, o: slotviz.watch(m, o).rewind(0), "PyTorch loop cannot be replayed"),
        (lambda m, o: slotviz.check(optim.Adam), "not with PyTorch"),
        (lambda m, o: slotviz.find_rate(m, X), "not with PyTorch"),
        (lambda m, o: slotviz.watch({}, type("Adam", (), {"__module__": "optax._src"})()), "Optax"),
    ],
)
def test_what_cannot_work_is_refused_by_name(call, words):
    model = mlp()
    with pytest.raises(slotviz.SlotvizError, match=re.escape(words)):
        call(model, optim.Adam(model.parameters()))


def test_a_frame_between_two_drains_has_the_step_of_its_values(monkeypatch):
    model, peaks = mlp(), {}
    optimizer = optim.Adam(model.parameters(), 0.01)
    run = slotviz.watch(model, optimizer)
    for name in ("drain_due", "frame_due", "quick_frame_due", "call_passed"):
        monkeypatch.setattr(run._engine.pacer, name, lambda *_, name=name: "quick" in name)

    def note(step):
        peaks[step + 1] = array(optimizer.state[model.out.bias]["exp_avg"]).max()
        run.log(own=step)

    train(model, optimizer, 30, after_step=note)
    stats = run.stats(model.out.bias, "exp_avg")
    assert set(range(18, 30)) <= set(stats["step"].tolist())
    assert stats["max"].tolist() == [peaks[step] for step in stats["step"]]
    assert run.series["own"].steps.tolist() == list(range(30))
