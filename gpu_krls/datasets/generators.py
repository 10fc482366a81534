"""The paper's three generated problems. The same arguments always give the same values."""

import numpy as np
from numpy.typing import NDArray
from scipy.integrate import RK45

from gpu_krls.engines.interface import Floats
from gpu_krls.models.docstrings import documented


def nonlinear_function(X: Floats) -> Floats:
    """Compute sin(x₁) + x₂ / 10 + cos(x₃), the function behind `nonlinear_regression`.

    Parameters
    ----------
    X : ndarray of shape (rows, 3)
        The inputs.

    Returns
    -------
    ndarray of shape (rows,)
        The values, with no noise.

    Examples
    --------
    >>> import numpy as np
    >>> from gpu_krls import datasets
    >>> datasets.nonlinear_function(np.array([[0.0, 5.0, 0.0]]))
    array([1.5])
    """
    return np.sin(X[:, 0]) + X[:, 1] / 10 + np.cos(X[:, 2])


@documented
def nonlinear_regression(n: int, noise: float = 0.1, seed: int = 0) -> tuple[Floats, Floats]:
    """Generate a regression problem with three inputs.

    Parameters
    ----------
    n : int
        The number of rows. A longer set starts with the rows of a shorter one.
    noise : float, default=0.1
        The standard deviation of the Gaussian noise in the targets.
    seed : int, default=0
        The seed of the inputs and of the noise.

    Returns
    -------
    X : ndarray of shape (n, 3)
        The inputs, which are uniform between −10 and 10.
    y : ndarray of shape (n,)
        `nonlinear_function` of the inputs, plus the noise.

    References
    ----------
    {lee}

    Examples
    --------
    >>> from gpu_krls import datasets
    >>> X, y = datasets.nonlinear_regression(100)
    >>> X.shape, y.shape
    ((100, 3), (100,))
    """
    # Separate streams, so that a longer set starts with the shorter one.
    inputs, errors = np.random.default_rng(seed).spawn(2)
    X = inputs.uniform(-10, 10, (n, 3))
    return X, nonlinear_function(X) + noise * errors.standard_normal(n)


def _nudge(seed: int) -> float:
    """Seed 0 is the paper's starting point. In a chaotic system any nudge gives another series."""
    return float(np.random.default_rng(seed).uniform(-0.05, 0.05)) if seed else 0.0


@documented
def mackey_glass(n: int, seed: int = 0) -> Floats:
    """Generate the chaotic Mackey-Glass series with a delay of 30.

    It takes Euler steps of 1 from x = 1.2 and a history of zeros, and keeps every sixth value.

    Parameters
    ----------
    n : int
        The number of values.
    seed : int, default=0
        0 gives the paper's starting point. Any other seed nudges it, which gives another series.

    Returns
    -------
    ndarray of shape (n,)
        The series.

    References
    ----------
    {lee}

    Examples
    --------
    >>> from gpu_krls import datasets
    >>> datasets.mackey_glass(4).round(3)
    array([1.2  , 0.638, 0.339, 0.18 ])
    """
    delay, stride = 30, 6
    x = [0.0] * delay + [1.2 + _nudge(seed)]
    for _ in range(stride * (n - 1)):
        past = x[-1 - delay]
        # Products round alike on every platform and pow does not, which chaos would magnify.
        fifth = past * past * past * past * past
        x.append(x[-1] - 0.1 * x[-1] + 0.2 * past / (1 + fifth * fifth))
    return np.array(x[delay::stride][:n])


@documented
def lorenz(n: int, seed: int = 0) -> Floats:
    """Generate the z coordinate of the chaotic Lorenz system, starting from (0, 1, 1.05).

    It takes four points for each step of an adaptive solver, so they are not evenly spaced in time.

    Parameters
    ----------
    n : int
        The number of values.
    seed : int, default=0
        0 gives the paper's starting point. Any other seed nudges it, which gives another series.

    Returns
    -------
    ndarray of shape (n,)
        The series.

    References
    ----------
    {lee}

    Examples
    --------
    >>> from gpu_krls import datasets
    >>> datasets.lorenz(500).shape
    (500,)
    """

    def velocity(_: float, point: NDArray) -> list[float]:
        x, y, z = point
        return [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z]

    solver = RK45(velocity, 0, [0, 1, 1.05 + _nudge(seed)], np.inf, rtol=1e-6, atol=1e-6)
    z = [solver.y[2]]
    while len(z) < n:
        solver.step()
        z.extend(solver.dense_output()(np.linspace(solver.t_old, solver.t, 5)[1:])[2])
    return np.array(z[:n])
