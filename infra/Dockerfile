# One image for the driver, Ray's hosts, MLflow and the services. From the checkout's root:
#   docker build --file infra/Dockerfile --tag mmtlab .
FROM python:3.14-slim-bookworm

# KubeRay's probes call wget, and `ray up` copies files with rsync.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/mmtlab
COPY pyproject.toml constraints.txt README.md ./
COPY platform platform
RUN pip install --no-cache-dir --constraint constraints.txt '.[cluster,phrases,probes]'
COPY experiments experiments
COPY infra/mlflow-server.sh /usr/local/bin/

RUN useradd --create-home --uid 1000 mmtlab
USER 1000
WORKDIR /home/mmtlab
# `ray up` reads HOME from the image, and mounts its token in ~/.ray, which Docker would create as root.
ENV HOME=/home/mmtlab
RUN mkdir .ray && mmtlab data fetch english
# The NVIDIA runtime, which `ray up` selects, mounts the driver only if the first two variables are set.
# GKE mounts it in /usr/local/nvidia.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=/usr/local/nvidia/bin:$PATH
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true
CMD ["mmtlab", "--help"]
