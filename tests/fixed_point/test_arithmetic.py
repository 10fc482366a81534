"""The kernel, the compiled loops and the reference give the same integers."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpu_krls.fixed_point import SVMSGD, Bits, Design, reference, sweep, train_designs
from gpu_krls.fixed_point.arithmetic import to_integers
from tests import nvrtc
from tests.emulator import emulated_gpu
from tests.emulator.build import compile_kernels

WIDTH = st.integers(2, 28)
DESIGN = st.builds(
    Design,
    st.builds(Bits, WIDTH, WIDTH, WIDTH),
    st.sampled_from([1, 2**-2, 2**-5, 2**-9]),
    st.sampled_from([0, 1, 2**-4]),
    st.integers(0, 3),
)


def problem(n=30, d=3):
    """On a coarse grid with both ends, so that ties and saturation are common."""
    random = np.random.default_rng(0)
    X = random.integers(-16, 17, (n, d)) / 16
    return X, np.where(X.sum(axis=1) + random.normal(size=n) > 0, 1, -1)


def by_reference(X, y, design, n_steps):
    rows = sweep.sample_order(len(X), 2, design.seed)[:n_steps]
    samples = zip(X[rows].tolist(), y[rows].tolist(), strict=True)
    return reference.train(samples, X.shape[1], design.bits, design.step, design.regularization)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(DESIGN, min_size=1, max_size=3))
def test_every_path_gives_the_references_integers(device, designs):
    X, y = problem()
    found = train_designs(X, y, designs, 2, [7, 60], device)
    assert found.tolist() == [
        [by_reference(X, y, design, n) for design in designs] for n in (7, 60)
    ]


def test_many_models_run_on_the_kernel_without_a_fault():
    designs = [Design(Bits(x, 6, w), seed=x) for x in range(2, 12) for w in range(4, 17)]
    with emulated_gpu(checked=True):
        on_gpu = train_designs(*problem(), designs, 1, device="cuda")
    assert on_gpu.tolist() == train_designs(*problem(), designs, 1, device="cpu").tolist()


@pytest.mark.parametrize("architecture", nvrtc.ARCHITECTURES)
def test_the_kernel_compiles_without_spills(architecture):
    assert nvrtc.resources(sweep.PROGRAM.source, architecture)["svm_sgd"]["spills"] == 0


def test_host_and_kernel_agree_on_the_record():
    facts = [
        f"__builtin_offsetof(SvmModel, {name}) == {at}"
        for name, (_, at) in sweep.SVM_MODEL.fields.items()
    ]
    facts += [
        f"sizeof(SvmModel) == {sweep.SVM_MODEL.itemsize}",
        f"SVM_THREADS == {sweep.SVM_THREADS}",
    ]
    assert compile_kernels(sweep.PROGRAM.source + "".join(f"static_assert({f});" for f in facts))


@pytest.mark.parametrize("bits", [Bits(4, 6, 9), Bits(3, 8, 5), Bits(8, 4, 14)])
def test_training_matches_an_independent_fixed_point_library(bits):
    fxp = pytest.importorskip("fxpmath")

    def held(values, width):
        return fxp.Fxp(values, True, width, width - 1, rounding="around", overflow="saturate")

    X, y = problem()
    w = held(np.zeros(4), bits.update)
    for row in sweep.sample_order(30, 2, 0):
        x, narrow = held(X[row], bits.input), held(w.get_val(), bits.weight)
        assert x.val.tolist() == to_integers(X[row], bits.input).tolist()
        score = (narrow[:3] * x).sum().get_val() + narrow.get_val()[3]
        push = 0.25 * y[row] * (y[row] * score <= 1)
        w = held((1 - 0.25 / 16) * w.get_val() + push * np.r_[x.get_val(), 1], bits.update)
    assert w.val.any()
    assert train_designs(X, y, [Design(bits, 0.25)], 2)[0, 0].tolist() == w.val.tolist()


def test_floating_point_is_the_limit_of_many_bits():
    X, y = problem(200)
    exact, fine, partly = (
        SVMSGD(2**-5, 2**-2, *bits).fit(X, y) for bits in ([None] * 3, (28, 28, 40), (None, 28, 40))
    )
    assert 0.1 < np.abs(exact.coef_).max() < 1
    for model in fine, partly:
        np.testing.assert_allclose(
            model.decision_function(X), exact.decision_function(X), atol=1e-6, equal_nan=False
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"input_bits": 32, "weight_bits": 32, "update_bits": 32},
            "overflow the accumulator: it needs 66",
        ),
        (
            {"input_bits": 4, "weight_bits": 4, "update_bits": 48, "step": 2**-12},
            "overflow the accumulator",
        ),
        ({"input_bits": 4, "weight_bits": 4, "update_bits": 9, "step": 0.03}, "step is a shift"),
        ({"input_bits": 1}, "input_bits must be"),
        ({"step": 0}, "step must be"),
    ],
)
def test_an_impossible_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        SVMSGD(**settings).fit(*problem())
