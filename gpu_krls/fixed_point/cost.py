"""The hardware that one sample takes, counted in full adders and stored bits."""

from dataclasses import dataclass

from gpu_krls.fixed_point.arithmetic import Bits, sum_bits
from gpu_krls.models.docstrings import documented


@dataclass(frozen=True)
class Cost:
    """The hardware that one sample takes.

    Attributes
    ----------
    adders : int
        The number of one-bit full adders.
    stored_bits : int
        The number of bits that hold the inputs and the weights.

    Examples
    --------
    >>> from gpu_krls.fixed_point import Cost
    >>> Cost(adders=400, stored_bits=100).energy(per_adder=1.5)
    600.0
    """

    adders: int
    stored_bits: int

    def energy(self, per_adder: float) -> float:
        """Estimate the energy of one sample, leaving out memory, wires and leakage.

        Parameters
        ----------
        per_adder : float
            The energy of one full adder.

        Returns
        -------
        float
            The energy of all the adders, in the same unit.
        """
        return self.adders * per_adder


def product_cost(n_terms: int, left_bits: int, right_bits: int) -> Cost:
    """A dot product, by array multipliers and ripple-carry adders."""
    adding = (n_terms - 1) * (sum_bits(left_bits, right_bits, n_terms) - 1)
    return Cost(n_terms * left_bits * right_bits + adding, n_terms * (left_bits + right_bits))


@documented
def svm_cost(n_inputs: int, bits: Bits) -> dict[str, Cost]:
    """Count the hardware that a linear SVM needs for one sample.

    The learning rate and the decay are shifts, which cost nothing.

    Parameters
    ----------
    n_inputs : int
        The number of features, not counting the bias.
    bits : Bits
        The three widths.

    Returns
    -------
    dict of Cost
        "classify" is the cost to decide a sample, and "train" to decide it and learn it.

    References
    ----------
    {sakr}

    Examples
    --------
    >>> from gpu_krls.fixed_point import Bits, svm_cost
    >>> svm_cost(9, Bits(4, 6, 9))["classify"]
    Cost(adders=357, stored_bits=96)
    """
    n_weights = n_inputs + 1
    adders = product_cost(n_weights, bits.input, bits.weight).adders
    return {
        "classify": Cost(adders, n_inputs * bits.input + n_weights * bits.weight),
        "train": Cost(
            adders + 2 * n_weights * bits.update, n_inputs * bits.input + n_weights * bits.update
        ),
    }
