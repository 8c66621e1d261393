"""Derived quantities, held against gradients that the test feeds and weights that it reads."""

import numpy as np
import pytest
import tensorflow as tf

import slotviz
from tests.generations.generations import EVERY, KERAS2, KERAS3, LEGACY, V1

rng = np.random.default_rng(0)
START, GRADIENTS = rng.normal(size=(5, 4)).astype("f4"), rng.normal(size=(4, 5, 4)).astype("f4")
ADAPTIVE, MOMENTS = {"rate", "epsilon", "gradient"}, {"rate", "momentum", "epsilon", "gradient"}
# A large epsilon, so that its place in the formula shows.
E = {"epsilon": 0.05}
KERAS = [
    ("SGD", {}, {"gradient"}),
    ("SGD", {"momentum": 0.8}, {"gradient"}),
    ("SGD", {"momentum": 0.8, "nesterov": True}, {"gradient"}),
    ("Adam", E, MOMENTS),
    ("Adam", {**E, "amsgrad": True, "beta_2": 0.5}, MOMENTS),
    ("Nadam", E, MOMENTS),
    ("Adamax", E, MOMENTS),
    ("RMSprop", E, ADAPTIVE),
    ("RMSprop", {**E, "momentum": 0.7}, ADAPTIVE),
    ("RMSprop", {**E, "centered": True}, ADAPTIVE),
    ("Adagrad", E, ADAPTIVE),
    ("Adadelta", E, {"rate", "gradient"}),
    ("Ftrl", {}, set()),
]
NEWER = [
    ("AdamW", {**E, "weight_decay": 0.3}, MOMENTS),
    ("SGD", {"weight_decay": 0.3}, {"gradient"}),
    ("Lion", {}, {"gradient"}),
    ("Lamb", E, MOMENTS - {"rate"}),
    ("Adafactor", {}, set()),
]
OLDEST = [
    ("GradientDescentOptimizer", {}, {"gradient"}),
    ("MomentumOptimizer", {"momentum": 0.8}, {"gradient"}),
    ("MomentumOptimizer", {"momentum": 0.8, "use_nesterov": True}, {"gradient"}),
    ("AdamOptimizer", E, MOMENTS),
    ("RMSPropOptimizer", E, ADAPTIVE),
    ("RMSPropOptimizer", {**E, "momentum": 0.7, "centered": True}, ADAPTIVE),
    ("AdagradOptimizer", {}, {"rate", "gradient"}),
    ("AdadeltaOptimizer", E, {"rate", "gradient"}),
]
CASES = [
    pytest.param(generation, *case, id=f"{generation}-{case[0]}-{'-'.join(case[1])}")
    for generation, cases in (
        *((each, KERAS + NEWER) for each in (*KERAS3, KERAS2)),
        (LEGACY, KERAS),
        (V1, OLDEST),
    )
    for case in cases
    if hasattr(generation.optimizers, case[0])
]


def variable(generation, values=START):
    kind = generation.keras.Variable if generation in KERAS3 else tf.Variable
    return kind(values, name="w")


def train(weight, optimizer, gradients=GRADIENTS):
    """The run, and the weight before the last update."""
    with slotviz.watch([weight], optimizer, every=1) as run:
        for gradient in gradients:
            before = weight.numpy()
            tensor = gradient if isinstance(gradient, tf.IndexedSlices) else tf.constant(gradient)
            optimizer.apply_gradients([(tensor, weight)])
    return run, before


def values(run, name):
    return np.array(run.figure("heatmap", "w", f"derived/{name}").data[0].z)


def offered(run):
    names = ("rate", "momentum", "epsilon", "gradient")
    quantities = run._current().frames.all[-1].catalog.quantity_names
    return {name for name in names if f"derived/{name}" in quantities}


@pytest.mark.parametrize(("generation", "name", "settings", "expected"), CASES)
def test_each_built_in_rule(generation, name, settings, expected):
    kind, weight = getattr(generation.optimizers, name), variable(generation)
    run, before = train(weight, kind(0.1, **settings))
    update = weight.numpy().astype("f8") - before
    assert offered(run) == expected
    np.testing.assert_allclose(values(run, "update"), update, rtol=1e-6)
    np.testing.assert_allclose(values(run, "ratio"), update / np.sqrt(np.mean(before**2)), 1e-5)
    if "gradient" in expected:
        np.testing.assert_allclose(values(run, "gradient"), GRADIENTS[-1], atol=2e-4)
    step = update + 0.1 * settings.get("weight_decay", 0) * before
    has_momentum = "momentum" in expected or "momentum" in settings
    if "rate" in expected and not has_momentum:
        np.testing.assert_allclose(-values(run, "rate") * GRADIENTS[-1], step, atol=1e-6)
    if name.startswith("Adam"):
        mean = sum(0.1 * 0.9**age * g for age, g in enumerate(GRADIENTS[::-1])) / (1 - 0.9**4)
        np.testing.assert_allclose(-values(run, "rate") * mean, step, atol=5e-6)
        np.testing.assert_allclose(-0.1 * values(run, "momentum"), step, atol=5e-6)
    # What the same optimizer does with no epsilon, where that leaves its slots the same.
    if (
        "epsilon" in expected
        and not {"momentum", "weight_decay"} & set(settings)
        and name != "Lamb"
    ):
        bare = variable(generation)
        _, bare_before = train(bare, kind(0.1, **{**settings, "epsilon": 1e-30}))
        lost = 1 - update / (bare.numpy() - bare_before)
        np.testing.assert_allclose(values(run, "epsilon"), lost, atol=2e-3)


@pytest.mark.parametrize("generation", EVERY, ids=str)
def test_a_subclass_inherits_the_formula_only_with_the_update(generation):
    base = type(generation.adam())
    rule = "update_step" if generation in (*KERAS3, KERAS2) else "_resource_apply_dense"

    def own_rule(self, *args, **kwargs):
        return getattr(base, rule)(self, *args, **kwargs)

    same, changed = type("Same", (base,), {}), type("Changed", (base,), {rule: own_rule})
    assert offered(train(variable(generation), same(0.1))[0]) == MOMENTS
    run, _ = train(variable(generation), changed(0.1))
    assert offered(run) == set()
    assert run.stats("w", "derived/update")["step"].tolist() == [1, 2, 3, 4]
    with pytest.raises(slotviz.SlotvizError, match=r"'derived/rate'\. Choose from 'derived/ratio'"):
        run.stats("w", "derived/rate")


def repeated_ids():
    ids = tf.constant([1, 1, 3])
    return [tf.IndexedSlices(tf.constant(g[:3]), ids, tf.constant([5, 4])) for g in GRADIENTS]


@pytest.mark.parametrize("generation", [*KERAS3, KERAS2, LEGACY], ids=str)
@pytest.mark.parametrize("name", ["Adam", "RMSprop", "Adagrad", "SGD"])
def test_a_sparse_gradient_with_repeated_ids_is_recovered_summed(generation, name):
    run, _ = train(variable(generation), getattr(generation.optimizers, name)(0.1), repeated_ids())
    summed = tf.convert_to_tensor(repeated_ids()[-1]).numpy()
    np.testing.assert_allclose(values(run, "gradient"), summed, atol=2e-4)


def test_a_rule_that_the_update_does_not_follow_gives_nothing():
    """Legacy SGD moves only the rows in the batch, whatever momentum the others have."""
    gradients = [GRADIENTS[0], *repeated_ids()]
    run, _ = train(variable(LEGACY), LEGACY.optimizers.SGD(0.1, 0.9), gradients)
    assert run.stats("w", "derived/gradient")["step"].tolist() == [1]


@pytest.mark.parametrize("generation", [*KERAS3, KERAS2], ids=str)
@pytest.mark.parametrize("sees_trace", [True, False])
@pytest.mark.parametrize(
    ("name", "settings", "change"),
    [
        ("Adam", E, ("beta_1", 0.5)),
        ("Adam", E, ("epsilon", 0.0501)),
        ("SGD", {"momentum": 0.9}, ("momentum", np.float32(0.5))),
        ("SGD", {}, ("weight_decay", 0.3)),
        ("Lion", {}, ("beta_2", 0.5)),
    ],
)
def test_a_setting_that_the_compiled_step_never_saw_is_not_used(
    generation, sees_trace, name, settings, change
):
    if not hasattr(generation.optimizers, name):
        pytest.skip(f"This Keras has no {name}.")
    weight, optimizer = variable(generation), getattr(generation.optimizers, name)(0.1, **settings)
    step = tf.function(lambda gradient: optimizer.apply_gradients([(gradient, weight)]))
    if not sees_trace:
        step(GRADIENTS[0])
    with slotviz.watch([weight], optimizer, every=1) as run:
        for gradient in GRADIENTS:
            step(gradient)
            run.log(loss=0)
        assert "gradient" in offered(run)
        setattr(optimizer, *change)
        step(GRADIENTS[0])
        run.log(loss=0)
    if not sees_trace:
        assert offered(run) == set()
        return
    np.testing.assert_allclose(values(run, "gradient"), GRADIENTS[0], atol=2e-4)
    if name == "Adam":
        root = np.sqrt(optimizer._velocities[0].numpy())
        np.testing.assert_allclose(values(run, "epsilon"), 0.05 / (root + 0.05), rtol=1e-5)


def test_a_step_lost_to_rounding_gives_no_gradient():
    run, _ = train(variable(KERAS2), KERAS2.optimizers.SGD(1e-8))
    assert not len(run.stats("w", "derived/gradient")["step"])


@pytest.mark.parametrize("shape", [(300, 70), (3, 3, 16, 40), (9000,), (7, 30, 40)], ids=str)
def test_a_large_tensor_is_sampled_and_says_so(shape):
    # Each element's gradient is its own flat index, so a cell shows which element it took.
    gradient = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    weight, optimizer = variable(KERAS2, np.zeros(shape, "f4")), KERAS2.optimizers.Adam()
    run = slotviz.watch([weight], optimizer)
    optimizer.apply_gradients([(tf.constant(gradient), weight)])
    assert run.stats("w", "derived/gradient")["sampled"].tolist() == [True]
    figure = run.figure("heatmap", "w", "derived/gradient")
    assert "sampled from" in figure.layout.annotations[0].text

    layout = run._current().catalog.quantities["w", "weight"].layout
    picture, cells = layout.crop(gradient, layout.whole), figure.data[0]
    rows, columns = (np.add(edges, 0.5).astype(int) for edges in (cells.y, cells.x))
    for (i, j), value in np.ndenumerate(np.array(cells.z)):
        assert round(value) in picture[rows[i] : rows[i + 1], columns[j] : columns[j + 1]]
    # One state is enough for the rate, so the live one covers every element.
    rates = np.array(run.figure("heatmap", "w", "derived/rate").data[0].z)
    assert rates.max() == pytest.approx(1e-3 * 0.001**0.5 / 1e-7, rel=1e-4)


def test_describe_names_a_slot_down_to_a_subclass_that_changes_the_update():
    class Mine(KERAS2.optimizers.Adam):
        def update_step(self, gradient, variable):
            super().update_step(gradient, variable)

    class Same(Mine):
        pass

    class Other(Mine):
        def update_step(self, gradient, variable):
            super().update_step(-gradient, variable)

    def meaning(kind):
        run, _ = train(variable(KERAS2), kind())
        return run._current().catalog.quantities["w", "m"].meaning

    slotviz.describe(Mine, "m", "Mean of <g>.", "m ← mean(g)")
    assert (meaning(Same).text, meaning(Same).formula) == ("Mean of <g>.", "m ← mean(g)")
    assert "changes the update rule" in meaning(Other).text
    with pytest.raises(slotviz.SlotvizError, match=r"optimizer's class first, not a .*Mine object"):
        slotviz.describe(Mine(), "m", "text")
    with pytest.raises(slotviz.SlotvizError, match="meaning as text"):
        slotviz.describe(Mine, "m", None)
