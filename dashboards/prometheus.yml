global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: mmtlab
    authorization:
      credentials_file: /run/secrets/mmtlab_token
    static_configs:
      - targets: ["metrics:9464"]  # `mmtlab metrics`
