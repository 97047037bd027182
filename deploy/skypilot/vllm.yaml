# docs/deploying.md says how to use this, and what of it has been run.
name: vllm

resources:
  accelerators: H100:1
  ports: 8000

workdir: .  # Launch from the repository's root.

envs:
  MODEL: HuggingFaceTB/SmolLM2-360M-Instruct

secrets:
  VLLM_API_KEY: null  # It must be given, since the port is open to all.

setup: |
  pip install uv
  uv venv --allow-existing --python 3.12 ~/vllm
  uv pip install --python ~/vllm --torch-backend auto --compile-bytecode --no-sources \
    ./packages/vllm-core ./packages/vllm-models ./packages/vllm-quant ./packages/vllm-serve \
    ./packages/vllm-structured ./packages/vllm-distributed ./packages/vllm-tools \
    ./packages/vllm-kernels-triton ./packages/vllm-kernels-cuda

run: |
  ~/vllm/bin/vllm serve "$MODEL" --tensor-parallel-size "$SKYPILOT_NUM_GPUS_PER_NODE"

service:  # For `sky serve up`.
  readiness_probe: /health
  replicas: 2
