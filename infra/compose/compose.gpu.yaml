# Gives the worker this machine's GPUs. It needs the NVIDIA Container Toolkit:
#   docker compose --file compose.yaml --file compose.gpu.yaml up
services:
  worker:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
