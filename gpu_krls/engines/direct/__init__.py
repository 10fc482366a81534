"""The direct solver: a model from its normal equations, in the letters of docs/algorithm.md."""
