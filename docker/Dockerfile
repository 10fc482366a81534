# From the project's folder:  docker build -f docker/Dockerfile -t gpu-krls .
# For a CUDA 12 driver, add:  --build-arg CUDA=12
# For another base, with apt and Python 3.11 or later, add:  --build-arg BASE=IMAGE
ARG CUDA=13
ARG BASE=cuda${CUDA}

FROM nvidia/cuda:12.9.1-base-ubuntu24.04 AS cuda12
FROM nvidia/cuda:13.0.2-base-ubuntu24.04 AS cuda13

# By default the base is one of the two stages above.
# hadolint ignore=DL3006
FROM ${BASE} AS python
# The base's newer driver libraries, in compat, fail on GeForce cards.
# Ubuntu keeps no old versions to pin.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* /usr/local/cuda*/compat

FROM python AS build
ARG CUDA
COPY pyproject.toml README.md /source/
COPY docker /source/docker
COPY kernels /source/kernels
COPY gpu_krls /source/gpu_krls
RUN sh /source/docker/install.sh /source /opt/gpu-krls "${CUDA}"

FROM python
ARG CUDA
# The kernels compile to machine code, which any driver of the same major version runs.
ENV NVIDIA_REQUIRE_CUDA="cuda>=${CUDA}.0"
COPY --from=build /opt/gpu-krls /opt/gpu-krls
RUN mkdir -m 1777 /cache /data
ENV PATH=/opt/gpu-krls/bin:$PATH
USER 1000:1000
WORKDIR /data
HEALTHCHECK --interval=5m --timeout=30s CMD ["gpu-krls", "--version"]
ENTRYPOINT ["gpu-krls"]
CMD ["--help"]
