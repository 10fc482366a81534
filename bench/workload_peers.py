"""What a user would write instead for some of the workloads, in float64 on the same device.

They need PyTorch, GPyTorch or himalaya, which are imported only here.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from bench import workloads
from bench.harness import Run
from bench.workloads import compute_rmse

Peer = Callable[[], float]
"""Fits, predicts, and returns the test RMSE."""

_GP_TUNING_ROWS = 2000
_GP_STEPS = 50


def _to_tensors(run: Run, *arrays: Any) -> list[Any]:
    import torch

    return [torch.as_tensor(array, device=run.device) for array in arrays]


def _evaluate_kernel(left: Any, right: Any, kernel: str, width: float) -> Any:
    import torch

    distances = torch.cdist(left / width, right / width)
    if kernel == "gaussian":
        return distances.square_().mul_(-0.5).exp_()
    distances *= 5**0.5
    return (1 + distances + distances * distances / 3) * torch.exp(-distances)


def _solve_positive(factors: Any, right: Any) -> Any:
    import torch

    whitened = torch.linalg.solve_triangular(factors, right, upper=False)
    return torch.linalg.solve_triangular(factors.mT, whitened, upper=True)


def _predict_nystroem(
    X: Any, y: Any, test_X: Any, kernel: str, width: float, penalties: Any, size: int
) -> Any:
    """(penalties, test rows), with the first `size` rows as the inducing points."""
    import torch

    points = X[:size]
    offset = y.mean()
    identity = torch.eye(len(points), dtype=X.dtype, device=X.device)
    factor = torch.linalg.cholesky(
        _evaluate_kernel(points, points, kernel, width) + 1e-6 * identity
    )
    R = torch.linalg.solve_triangular(factor, identity, upper=False)
    Z = _evaluate_kernel(X, points, kernel, width) @ R.T
    factors = torch.linalg.cholesky(Z.T @ Z + penalties[:, None, None] * identity)
    moments = (Z.T @ (y - offset))[None, :, None].expand(len(penalties), -1, -1)
    weights = R.T @ _solve_positive(factors, moments)[..., 0].T
    return (_evaluate_kernel(test_X, points, kernel, width) @ weights).T + offset


def _create_grid(run: Run) -> Peer:
    """The same 72 settings, five folds and 1,000 inducing points."""
    import torch

    table = workloads.load_table(run, "kin40k")
    settings = list(product(workloads.GRID_KERNELS, workloads.GRID_WIDTHS))

    def predict(X: Any, y: Any, test_X: Any, index: int, penalties: Any) -> Any:
        mean = X.mean(0)
        std = X.std(0)
        scaled_X = (X - mean) / std
        scaled_test_X = (test_X - mean) / std
        return _predict_nystroem(scaled_X, y, scaled_test_X, *settings[index], penalties, 1000)

    def search() -> float:
        X, y, test_X, penalties = _to_tensors(run, *table[:3], workloads.GRID_PENALTIES)
        errors = torch.zeros(len(settings), len(penalties), device=run.device)
        for fold in np.array_split(np.arange(len(X)), 5):
            test = slice(fold[0], fold[-1] + 1)
            train = [torch.cat([array[: test.start], array[test.stop :]]) for array in (X, y)]
            for index in range(len(settings)):
                errors[index] += (
                    (predict(*train, X[test], index, penalties) - y[test]).square().mean(1)
                )
        index, best = divmod(int(errors.argmin()), len(penalties))
        predictions = predict(X, y, test_X, index, penalties[best, None])
        return compute_rmse(predictions[0].cpu(), table.test_y)

    return search


def _create_one_model(size: int, run: Run) -> Peer:
    table = workloads.generate_table(run, 100_000)

    def fit() -> float:
        *data, penalties = _to_tensors(run, *table[:3], np.array([workloads.ONE_MODEL_PENALTY]))
        width = workloads.ONE_MODEL_WIDTH
        predictions = _predict_nystroem(*data, "gaussian", width, penalties, size)
        return compute_rmse(predictions[0].cpu(), table.test_y)

    return fit


def _create_targets(run: Run) -> Peer:
    from himalaya.backend import set_backend
    from himalaya.kernel_ridge import KernelRidgeCV

    backend = set_backend("cupy" if run.device == "cuda" else "numpy")
    X, Y, test_X, test_Y = workloads.generate_targets(run)
    kernel_params = {"gamma": 0.5 / workloads.TARGET_WIDTH**2}
    model = KernelRidgeCV(workloads.TARGET_PENALTIES, "rbf", kernel_params, fit_intercept=True)
    return lambda: compute_rmse(backend.to_numpy(model.fit(X, Y).predict(test_X)), test_Y)


def _create_exact_gp(name: str, run: Run) -> Peer:
    """A length scale per feature, by Adam on a subset. Then all the rows, by Cholesky."""
    import gpytorch
    import torch

    table = workloads.load_table(run, name)

    class ExactModel(gpytorch.models.ExactGP):
        def __init__(self, X: Any, y: Any) -> None:
            super().__init__(X, y, gpytorch.likelihoods.GaussianLikelihood())
            matern = gpytorch.kernels.MaternKernel(2.5, ard_num_dims=X.shape[1])
            matern.lengthscale = X.shape[1] ** 0.5
            self.kernel = gpytorch.kernels.ScaleKernel(matern)
            self.likelihood.noise = 0.1

        def forward(self, X: Any) -> Any:
            return gpytorch.distributions.MultivariateNormal(X.new_zeros(len(X)), self.kernel(X))

    def fit() -> float:
        mean = table.X.mean(0)
        std = table.X.std(0).clip(1e-9)
        offset = table.y.mean()
        scaled = (table.X - mean) / std, table.y - offset, (table.test_X - mean) / std
        X, y, test_X = _to_tensors(run, *scaled)
        subset = slice(_GP_TUNING_ROWS)
        model = ExactModel(X[subset], y[subset]).to(run.device).double()
        likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        optimizer = torch.optim.Adam(model.parameters(), 0.2)
        with gpytorch.settings.max_cholesky_size(_GP_TUNING_ROWS):
            for _ in range(_GP_STEPS):
                optimizer.zero_grad()
                (-likelihood(model(X[subset]), y[subset])).backward()
                optimizer.step()
        with torch.no_grad():
            K = torch.cat([model.kernel(rows, X).to_dense() for rows in X.split(4096)])
            K.diagonal().add_(model.likelihood.noise)
            weights = _solve_positive(torch.linalg.cholesky(K), y[:, None])
            predictions = model.kernel(test_X, X).to_dense() @ weights
        return compute_rmse(predictions[:, 0].cpu() + offset, table.test_y)

    return fit


def _predict_best_ridge(X: Any, y: Any, test_X: Any, mask: Any) -> Any:
    """Kernel ridge for a padded batch, with each id's best of 16 settings by leave-one-out."""
    import torch

    offsets = (y * mask).sum(1, True) / mask.sum(1, True)
    centred = ((y - offsets) * mask)[..., None]
    identity = torch.eye(X.shape[1], dtype=X.dtype, device=X.device)
    errors = []
    predictions = []
    for width in 0.7, 1.3, 2.2, 4:
        K = _evaluate_kernel(X, X, "gaussian", width) * mask[:, None] * mask[..., None]
        test_K = _evaluate_kernel(test_X, X, "gaussian", width)
        for penalty in 1e-4, 1e-3, 0.03, 1:
            factors = torch.linalg.cholesky(K + penalty * identity)
            R = torch.linalg.solve_triangular(factors, identity, upper=False)
            weights = R.mT @ (R @ centred)
            errors.append((weights[..., 0] / R.square().sum(1)).square().sum(1))
            predictions.append((test_K @ weights)[..., 0] + offsets)
    return torch.stack(predictions)[torch.stack(errors).argmin(0), torch.arange(len(X))]


def _create_ids(run: Run) -> Peer:
    """The ids are padded in ten groups of like size."""
    X, y, test_X, test_y = workloads.generate_ids(run)

    def fit() -> float:
        train_rows = X.groupby("id").indices
        test_rows = test_X.groupby("id").indices
        inputs = X.drop(columns="id").to_numpy()
        test_inputs = test_X.drop(columns="id").to_numpy()
        names = sorted(train_rows, key=lambda name: len(train_rows[name]))
        predictions = np.empty(len(test_X))
        for group in np.array_split(names, min(10, len(names))):
            counts = np.array([len(train_rows[name]) for name in group])
            rows = np.array([np.resize(train_rows[name], counts.max()) for name in group])
            tested = np.array([test_rows[name] for name in group])
            mask = np.arange(counts.max()) < counts[:, None]
            tensors = _to_tensors(run, inputs[rows], y.to_numpy()[rows], test_inputs[tested], mask)
            predictions[tested] = _predict_best_ridge(*tensors).cpu()
        return compute_rmse(predictions, test_y)

    return fit


class PeerEntry(NamedTuple):
    label: str
    package: str
    create: Callable[[Run], Peer]


_NYSTROEM = "Nyström in PyTorch", "torch"
_EXACT_GP = "an exact GP in GPyTorch", "gpytorch"
PEERS = {
    "kin40k grid": PeerEntry(*_NYSTROEM, _create_grid),
    "one model, m = 1,000": PeerEntry(*_NYSTROEM, partial(_create_one_model, 1000)),
    "one model, m = 4,000": PeerEntry(*_NYSTROEM, partial(_create_one_model, 4000)),
    "one model, m = 16,000": PeerEntry(*_NYSTROEM, partial(_create_one_model, 16_000)),
    "2,000 targets": PeerEntry("himalaya", "himalaya", _create_targets),
    "500 ids": PeerEntry("batched kernel ridge in PyTorch", "torch", _create_ids),
    "KRLS(), airfoil": PeerEntry(*_EXACT_GP, partial(_create_exact_gp, "airfoil")),
    "KRLS(), kin40k": PeerEntry(*_EXACT_GP, partial(_create_exact_gp, "kin40k")),
    "KRLS(), protein": PeerEntry(*_EXACT_GP, partial(_create_exact_gp, "protein")),
}
"""By the name of a workload."""
