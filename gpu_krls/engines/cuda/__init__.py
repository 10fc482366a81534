"""The CUDA engine: CuPy arrays, and the RawKernels in kernels/."""
