#!/usr/bin/env bash
# Writes random secrets to the .env that Compose reads. It never replaces one that exists.
set -euo pipefail -o noclobber
mkdir -p "$(dirname "$0")/../../data"  # otherwise Docker creates it, owned by root
umask 077
for name in POSTGRES_PASSWORD S3_SECRET MLFLOW_PASSWORD MLFLOW_SECRET_KEY RAY_AUTH_TOKEN \
  MMTLAB_TOKEN GRAFANA_PASSWORD; do
  echo "$name=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')"
done >"$(dirname "$0")/.env"
