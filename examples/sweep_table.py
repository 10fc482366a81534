"""Sweep a grid of settings on a table of house prices, and test the winner on other houses.

All settings and folds train as one batch. On the CPU it prints:

    18 settings × 5 folds on cpu. The best:
      kernel  penalty  width  rmse
    gaussian   0.0001    2.0  17.6
    gaussian   0.0100    2.0  19.6
     laplace   0.0100    8.0  20.4
    The mean baseline has an RMSE of 151.0.
    The linear baseline has an RMSE of 64.6.
    The winner agrees with the float64 reference: True
    Its R² on 100 other houses is 0.981.
"""

import pandas as pd

from gpu_krls import KRLS, SweepCV
from gpu_krls.datasets import samples


def main() -> None:
    houses = samples.houses(500)
    X, y = pd.get_dummies(houses[["area", "age", "district"]]), houses["price"]

    grid = {"kernel": ["gaussian", "laplace"], "width": [0.5, 2, 8], "penalty": [1e-4, 1e-2, 1]}
    search = SweepCV(KRLS(), grid, cv=5).fit(X[:400], y[:400])

    results = pd.DataFrame(search.cv_results_["params"]).assign(rmse=search.cv_results_["rmse"])
    print(f"{len(results)} settings × {search.n_splits_} folds on {search.device_}. The best:")
    print(results.nsmallest(3, "rmse").round({"rmse": 1}).to_string(index=False))
    for name, rmse in search.baselines().items():
        print(f"The {name} baseline has an RMSE of {rmse:.1f}.")
    print("The winner agrees with the float64 reference:", search.verify().agrees)
    print(f"Its R² on 100 other houses is {search.score(X[400:], y[400:]):.3f}.")


if __name__ == "__main__":
    main()
