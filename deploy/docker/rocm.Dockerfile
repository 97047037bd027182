# docker build -f deploy/docker/rocm.Dockerfile -t vllm:rocm .

FROM python:3.12-slim-bookworm AS build
RUN pip install --no-cache-dir uv && uv venv /opt/vllm
# PyTorch's wheels bring ROCm with them. The host needs the amdgpu driver.
ARG TORCH_BACKEND=rocm7.2
COPY packages packages
# PyTorch for ROCm brings its own Triton under another name, which the usual one would overwrite.
RUN echo triton > excluded.txt
RUN --mount=type=cache,target=/root/.cache/uv \
    uv pip install --python /opt/vllm --torch-backend "$TORCH_BACKEND" \
    --compile-bytecode --link-mode copy --no-sources --excludes excluded.txt \
    ./packages/vllm-core ./packages/vllm-models ./packages/vllm-quant ./packages/vllm-serve \
    ./packages/vllm-structured ./packages/vllm-distributed ./packages/vllm-tools \
    ./packages/vllm-kernels-triton ./packages/vllm-kernels-rocm

FROM python:3.12-slim-bookworm
# Triton compiles its launcher with a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/vllm /opt/vllm
RUN useradd --create-home --uid 1000 vllm && install -d -o vllm -g vllm /home/vllm/.cache
USER 1000
ENV PATH=/opt/vllm/bin:$PATH TRITON_CACHE_DIR=/home/vllm/.cache/triton
# A published port can't reach a container's loopback.
ENV VLLM_DEFAULT_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["vllm", "serve"]
