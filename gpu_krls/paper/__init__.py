"""Reproduces Lee, Nikolopoulos and Vandierendonck, Mixed-Precision KRLS (IEEE TNNLS, 2020)."""
