"""Flag faults in 200 pumps while their models learn, from one `update` a day.

A reading is suspect if it lies far outside its model's bounds. A state is suspect if it is unlike
all that the pump has been in, which is the test of Ahmed, Coates and Lakhina (2007), "Multivariate
online anomaly detection using kernel recursive least squares". With or without a GPU it prints:

    Pump 17, day 4, reading 100: the pressure is 16 deviations off
    Pump 42, day 6, reading 250: an unfamiliar state, of novelty 0.8
    2 alarms in 345,600 readings
"""

import numpy as np

from gpu_krls import KRLSBatch

N_PUMPS, N_DAYS, READINGS = 200, 8, 288
DAYS_TO_LEARN, MOST_DEVIATIONS, MOST_NOVELTY = 2, 6, 0.1


def simulate() -> tuple[np.ndarray, np.ndarray]:
    """Each pump's pressure follows its speed and temperature along a curve of its own."""
    random = np.random.default_rng(0)
    states = random.uniform(-1, 1, (N_DAYS, N_PUMPS, READINGS, 2))
    states[6, 42, 250, 1] = 3  # It overheats.
    gain, loss = random.uniform(0.5, 1.5, (2, N_PUMPS, 1))
    pressure = gain * np.sin(2 * states[..., 0]) - loss * np.tanh(states[..., 1]) ** 2
    pressure[4, 17, 100] -= 0.8  # It leaks.
    return states, pressure + random.normal(0, 0.05, pressure.shape)


def main() -> None:
    batch, n_alarms = KRLSBatch(width=1.0, threshold=1e-3, penalty=1e-3), 0
    for day, (states, pressure) in enumerate(zip(*simulate(), strict=True)):
        # All three are from just before each reading was learned.
        mean, std, novelty = batch.update(states, pressure, return_std=True, return_novelty=True)
        if day < DAYS_TO_LEARN:
            continue
        deviations = abs(pressure - mean) / std
        for pump, row in np.argwhere((deviations > MOST_DEVIATIONS) | (novelty > MOST_NOVELTY)):
            if novelty[pump, row] > MOST_NOVELTY:
                cause = f"an unfamiliar state, of novelty {novelty[pump, row]:.1f}"
            else:
                cause = f"the pressure is {deviations[pump, row]:.0f} deviations off"
            print(f"Pump {pump}, day {day}, reading {row}: {cause}")
            n_alarms += 1
    print(f"{n_alarms} alarms in {(N_DAYS - DAYS_TO_LEARN) * N_PUMPS * READINGS:,} readings")


if __name__ == "__main__":
    main()
