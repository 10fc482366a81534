#!/bin/sh
# All of the image's install steps: install.sh SOURCE PREFIX CUDA
# SOURCE is the project's folder or a wheel, and CUDA is 12 or 13.
# The command is PREFIX/bin/gpu-krls, and PREFIX/bin/python has the library.
set -eu
source=$1 prefix=$2 cuda=$3

python3 -m venv "$prefix/venv"
"$prefix/venv/bin/python" -m pip install --quiet "${source}[cuda$cuda,dask]"
install -D -m 755 "$(dirname "$0")/gpu-krls" "$prefix/bin/gpu-krls"
ln -sf gpu-krls "$prefix/bin/python"
ln -sf gpu-krls "$prefix/bin/python3"

# Compile the CPU engine now, so that a container on this kind of processor starts at once.
NUMBA_CACHE_DIR="$prefix/compiled" "$prefix/venv/bin/gpu-krls" doctor --device cpu
chmod -R a+rX "$prefix"
