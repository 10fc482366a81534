"""Follow 1,000 sensors with a model each. At every tick, all predict a reading and then learn it.

With a usable GPU the readings are CuPy arrays, and both they and the predictions stay on the GPU.
On a machine with no GPU it prints:

    No GPU is usable, so the streams are NumPy arrays and the models are on the CPU.
    Ticks 1 to 50: RMSE 0.278
    Ticks 51 to 100: RMSE 0.069
    Ticks 101 to 150: RMSE 0.060
    Ticks 151 to 200: RMSE 0.056
    The noise is 0.05. A model keeps 36 samples or so.
"""

import numpy as np

from gpu_krls import DeviceError, KRLSBatch

SETTINGS = {"width": 1.0, "threshold": 1e-2, "penalty": 1e-2, "max_dictionary": 50}
NOISE = 0.05


def simulate(n_streams: int, n_ticks: int) -> tuple[np.ndarray, np.ndarray]:
    """Each sensor responds to its two inputs along a curve of its own."""
    random = np.random.default_rng(0)
    phase, slope = random.uniform(-1, 1, (2, n_streams, 1))
    X = random.uniform(-2, 2, (n_ticks, n_streams, 1, 2))  # A tick is (streams, 1 row, 2 inputs).
    y = np.sin(X[..., 0] + 3 * phase) + slope * np.tanh(X[..., 1])
    return X, y + random.normal(0, NOISE, y.shape)


def main(n_streams: int = 1000, n_ticks: int = 200) -> None:
    try:
        batch = KRLSBatch(**SETTINGS, device="cuda")
    except DeviceError:  # `gpu-krls doctor` says why.
        batch = KRLSBatch(**SETTINGS, device="cpu")
        to_device = to_host = np.asarray
        print("No GPU is usable, so the streams are NumPy arrays and the models are on the CPU.")
    else:
        import cupy

        to_device, to_host = cupy.asarray, cupy.asnumpy
        print(f"The streams are CuPy arrays, and the models are on {batch.device}.")

    X, y = simulate(n_streams, n_ticks)
    inputs, readings = to_device(X), to_device(y)  # A live feed would make these tick by tick.

    # `update` returns what each model predicted before it saw the reading.
    predictions = [batch.update(inputs[tick], readings[tick]) for tick in range(n_ticks)]

    errors = np.array([to_host(one) for one in predictions]) - y
    for ticks in np.array_split(np.arange(n_ticks), 4):
        rmse = np.sqrt(np.mean(errors[ticks] ** 2))
        print(f"Ticks {ticks[0] + 1} to {ticks[-1] + 1}: RMSE {rmse:.3f}")
    print(f"The noise is {NOISE}. A model keeps {batch.dictionary_size.mean():.0f} samples or so.")


if __name__ == "__main__":
    main()
