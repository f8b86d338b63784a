# The whole stack on one machine. Run make-secrets.sh once, then `docker compose up --build`.
name: mmtlab

x-s3: &s3
  AWS_ACCESS_KEY_ID: mmtlab
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?run make-secrets.sh}
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
x-tracking: &tracking
  MLFLOW_TRACKING_URI: http://mlflow:5000
  MLFLOW_TRACKING_USERNAME: admin
  MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?run make-secrets.sh}
  MMTLAB_MLFLOW_URL: http://localhost:5000
x-ray: &ray
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?run make-secrets.sh}
x-mmtlab: &mmtlab
  image: mmtlab
  pull_policy: never
  init: true
  restart: unless-stopped
  depends_on:
    bucket: {condition: service_completed_successfully}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make-secrets.sh}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1], interval: 5s, retries: 20}

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only its S3 API checks credentials, so its other ports bind to the container's loopback.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.volumeSizeLimitMB=1024
      -volume.max=0 -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    environment: *s3
    volumes: [s3:/data]
    ports: ["127.0.0.1:8333:8333"]

  bucket:
    image: mmtlab
    build: {context: ../.., dockerfile: infra/Dockerfile}
    restart: on-failure
    depends_on: [s3]
    environment: {<<: *s3, AWS_MAX_ATTEMPTS: "10"}
    command:
      - python
      - -c
      - import boto3; s3 = boto3.client("s3"); s3.list_buckets().get("Buckets") or s3.create_bucket(Bucket="mmtlab")

  mlflow:
    <<: *mmtlab
    depends_on:
      bucket: {condition: service_completed_successfully}
      postgres: {condition: service_healthy}
    command: [mlflow-server.sh, --workers=2]
    environment:
      <<: *s3
      PGPASSWORD: ${POSTGRES_PASSWORD:?run make-secrets.sh}
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://mlflow@postgres/mlflow
      MLFLOW_ARTIFACTS_DESTINATION: s3://mmtlab/mlflow
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:5000,127.0.0.1:5000
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?run make-secrets.sh}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET_KEY:?run make-secrets.sh}
    ports: ["127.0.0.1:5000:5000"]

  head:
    <<: *mmtlab
    command: [ray, start, --block, --head, --num-cpus=0, --dashboard-host=0.0.0.0]
    environment:
      <<: [*s3, *tracking, *ray]
      RAY_ADDRESS: head:6379
    shm_size: 2gb
    volumes: ["${MMTLAB_DATA:-../../data}:/data:ro"]
    ports: ["127.0.0.1:8265:8265"]

  worker:
    <<: *mmtlab
    command: [ray, start, --block, "--address=head:6379"]
    environment:
      <<: [*s3, *ray]
    shm_size: 2gb

  metrics:
    <<: *mmtlab
    command: [mmtlab, metrics, "s3://mmtlab/runs", --host=0.0.0.0]
    environment:
      <<: *s3
      MMTLAB_TOKEN: ${MMTLAB_TOKEN:?run make-secrets.sh}
    networks: [default, monitoring]

  serve:
    <<: *mmtlab
    profiles: [serve]  # once `mmtlab retrain` has promoted a champion
    command: [mmtlab, serve, "models:/${MMTLAB_MODEL:-mmtlab}@champion", --host=0.0.0.0]
    environment:
      <<: *tracking
      MMTLAB_TOKEN: ${MMTLAB_TOKEN:?run make-secrets.sh}
    ports: ["127.0.0.1:8000:8000"]

  # It has no authentication, so it is not published and only Grafana and the exporter share its network.
  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    secrets: [mmtlab_token]
    volumes:
      - ../../dashboards/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../../dashboards/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    networks: [monitoring]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run make-secrets.sh}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ../../dashboards/grafana/datasource.yml:/etc/grafana/provisioning/datasources/mmtlab.yml:ro
      - ../../dashboards/grafana/provider.yml:/etc/grafana/provisioning/dashboards/mmtlab.yml:ro
      - ../../dashboards/grafana:/etc/grafana/mmtlab:ro
    networks: [monitoring]
    ports: ["127.0.0.1:3000:3000"]

networks:
  monitoring:

secrets:
  mmtlab_token: {environment: MMTLAB_TOKEN}

volumes:
  postgres:
  s3:
  prometheus:
