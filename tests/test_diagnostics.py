import numpy as np

from gpu_krls import KRLS, Forecaster, KRLSBatch, diagnose
from gpu_krls.reference import Kernel, ReferenceKRLS
from tests.support import assert_close, long_table, smooth_problem, waves


def test_figures_match_those_of_the_references_matrices(device):
    X, y = smooth_problem(300)
    batch, reference = (
        KRLSBatch([5, 1.5], 1e-3, 1e-6, device=device),
        ReferenceKRLS(Kernel(1.5), 1e-3, 1e-6),
    )
    batch.update(X, y)
    reference.update(X, y)
    found, m = diagnose(batch, 1), reference.dictionary_size
    K = np.array([reference.kernel(reference.dictionary, x) for x in reference.dictionary])
    assert_close(found.kernel_condition / np.linalg.cond(K + 1e-6 * np.eye(m)), 1, 1e-6)
    assert_close(found.covariance_condition / np.linalg.cond(reference.P), 1, 1e-2)
    assert found.state_bytes == 6 * m * (m + 1) + 8 * m * 4
    assert 1 < found.largest_norm <= 1e3
    assert found.float32_is_safe(1e-6)
    assert not found.float32_is_safe(found.least_kernel_error / 2)


def test_any_model_can_be_diagnosed():
    assert np.isnan(diagnose(KRLS(method="tracker").fit(*smooth_problem(30))).covariance_condition)
    many = Forecaster(3).fit(long_table(waves([40, 90])))
    assert diagnose(many, "s1").dictionary_size == many.dictionary_size_[1]
