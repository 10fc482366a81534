"""Engines train batches of models on one device. Only the CUDA engine imports CuPy."""
