# Build from the repository's root, with --target cpu or --target cuda.
FROM python:3.15-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
# Compiled kernels go under /cache. Any user may write there, so that `--user` works.
ENV HOME=/cache NUMBA_CACHE_DIR=/cache/numba
RUN useradd --uid 1000 --no-create-home gpucluster && install -d -m 1777 /cache /data
COPY pyproject.toml README.md /source/
COPY gpucluster /source/gpucluster
WORKDIR /data
ENTRYPOINT ["gpucluster"]
CMD ["--help"]

FROM base AS cuda
# The CUDA libraries come as wheels; the NVIDIA container runtime supplies the driver.
ARG CUDA_EXTRA=cuda12
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN python -m pip install "/source[plot,${CUDA_EXTRA}]"
USER 1000

FROM base AS cpu
RUN python -m pip install "/source[plot]"
USER 1000
