# docker build -f deploy/docker/cuda.Dockerfile -t vllm:cuda .

FROM python:3.12-slim-bookworm AS build
RUN pip install --no-cache-dir uv && uv venv /opt/vllm
# PyTorch's wheels bring CUDA with them. The host's driver must be new enough for this version.
ARG TORCH_BACKEND=cu130
COPY packages packages
RUN --mount=type=cache,target=/root/.cache/uv \
    uv pip install --python /opt/vllm --torch-backend "$TORCH_BACKEND" \
    --compile-bytecode --link-mode copy --no-sources \
    ./packages/vllm-core ./packages/vllm-models ./packages/vllm-quant ./packages/vllm-serve \
    ./packages/vllm-structured "./packages/vllm-distributed[nixl]" ./packages/vllm-tools \
    ./packages/vllm-kernels-triton ./packages/vllm-kernels-cuda

FROM python:3.12-slim-bookworm
# Triton compiles its launcher with a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/vllm /opt/vllm
RUN useradd --create-home --uid 1000 vllm && install -d -o vllm -g vllm /home/vllm/.cache
USER 1000
ENV PATH=/opt/vllm/bin:$PATH TRITON_CACHE_DIR=/home/vllm/.cache/triton
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# A published port can't reach a container's loopback.
ENV VLLM_DEFAULT_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["vllm", "serve"]
