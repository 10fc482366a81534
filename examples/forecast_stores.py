"""Backtest a forecast of 30 stores' daily sales against simple baselines, then forecast a week.

A lower MASE is better, and the 90% intervals should cover about 0.9 of the values. On the CPU
it prints:

    The last three weeks, each forecast from the days before it:
                        MASE    RMSE  coverage
    method
    forecast            0.88   21.54      0.88
    last value          4.29  120.56       NaN
    seasonal naive (7)  1.09   25.51       NaN
    linear              1.12   27.07       NaN

    Next week has 210 forecasts. The first are:
    unique_id         ds  forecast  lower  upper
      store_1 2024-07-01       546    499    597
      store_1 2024-07-02       566    516    619
      store_1 2024-07-03       593    544    645
"""

from gpu_krls import AutoForecaster, backtest, backtest_scores
from gpu_krls.datasets import samples


def main() -> None:
    sales = samples.stores(n_stores=30)  # a long table, with the columns unique_id, ds and y
    model = AutoForecaster(horizon=7)

    rows = backtest(model, sales, n_windows=3)
    print("The last three weeks, each forecast from the days before it:")
    print(backtest_scores(rows).round(2))

    week = model.fit(sales).predict_interval(0.9)
    print(f"\nNext week has {len(week)} forecasts. The first are:")
    print(week.head(3).to_string(index=False, float_format="{:.0f}".format))


if __name__ == "__main__":
    main()
