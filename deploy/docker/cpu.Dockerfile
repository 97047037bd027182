# docker build -f deploy/docker/cpu.Dockerfile -t vllm:cpu .

FROM python:3.12-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ make \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir uv && uv venv /opt/vllm
ARG TORCH_BACKEND=cpu
COPY packages packages
RUN --mount=type=cache,target=/root/.cache/uv \
    uv pip install --python /opt/vllm --torch-backend "$TORCH_BACKEND" \
    --compile-bytecode --link-mode copy --no-sources \
    ./packages/vllm-core ./packages/vllm-models ./packages/vllm-quant ./packages/vllm-serve \
    ./packages/vllm-structured ./packages/vllm-distributed ./packages/vllm-tools \
    ./packages/vllm-cpu

FROM python:3.12-slim-bookworm
COPY --from=build /opt/vllm /opt/vllm
RUN useradd --create-home --uid 1000 vllm && install -d -o vllm -g vllm /home/vllm/.cache
USER 1000
ENV PATH=/opt/vllm/bin:$PATH
# A published port can't reach a container's loopback.
ENV VLLM_DEFAULT_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["vllm", "serve"]
