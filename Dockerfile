# docker build --tag kvrelay:0.1.0 .                      for CPUs
# docker build --tag kvrelay:0.1.0-cuda --target cuda .   for NVIDIA GPUs

FROM python:3.12-bookworm AS wheel
WORKDIR /src
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM python:3.12-slim-bookworm AS base
# Its home is where models and compiled kernels are kept.
RUN useradd --no-log-init --uid 10001 --home-dir /cache --create-home kvrelay && python -m venv /opt/kvrelay
ENV PATH=/opt/kvrelay/bin:$PATH HOME=/cache KVRELAY_HOST=::
EXPOSE 50051 8000
# No shell stands between, so SIGTERM reaches the server, which then drains.
ENTRYPOINT ["kvrelay"]
CMD ["--help"]

FROM base AS cuda
# Triton compiles its launcher at run time. Debian keeps only the latest version of each package.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# This build of torch brings the CUDA libraries, and the container runtime brings the driver.
RUN pip install --no-cache-dir torch==2.13.0
RUN --mount=from=wheel,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl smg-grpc-proto==0.4.28 \
    opentelemetry-exporter-otlp-proto-grpc==1.46.2 opentelemetry-exporter-otlp-proto-http==1.46.2 \
    nixl-cu12==1.5.2 nixl-cu13==1.5.2
# GKE mounts the driver under /usr/local/nvidia, and adds it to no search path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 10001:10001

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0
RUN --mount=from=wheel,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl smg-grpc-proto==0.4.28 \
    opentelemetry-exporter-otlp-proto-grpc==1.46.2 opentelemetry-exporter-otlp-proto-http==1.46.2 \
    && pip uninstall --yes triton
USER 10001:10001
