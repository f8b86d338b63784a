#!/usr/bin/env bash
# MLflow's server, behind a password, on PostgreSQL and S3. Secrets come from the environment,
# so that no command line or log contains one. Further arguments go to `mlflow server`.
set -euo pipefail
: "${MLFLOW_BACKEND_STORE_URI:?such as postgresql+psycopg2://USER@HOST/DATABASE, with PGPASSWORD set}"
: "${MLFLOW_ARTIFACTS_DESTINATION:?such as s3://BUCKET/mlflow}"
: "${MLFLOW_SERVER_ALLOWED_HOSTS:?each HOST:PORT that clients use, separated by commas}"
: "${MLFLOW_AUTH_ADMIN_PASSWORD:?}" "${MLFLOW_FLASK_SERVER_SECRET_KEY:?}"

MLFLOW_AUTH_CONFIG_PATH=$(mktemp)
cat >"$MLFLOW_AUTH_CONFIG_PATH" <<END
[mlflow]
default_permission = READ
database_uri = $MLFLOW_BACKEND_STORE_URI
admin_username = admin
auth_cache_ttl_seconds = 60
END
export MLFLOW_AUTH_CONFIG_PATH MLFLOW_DISABLE_TELEMETRY=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
exec mlflow server --app-name basic-auth --host 0.0.0.0 --port 5000 "$@"
