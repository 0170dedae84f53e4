# prometheus --config.file configs/monitoring/prometheus.yml --web.listen-address 127.0.0.1:9090
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: rlserve
    static_configs:
      - targets: ["127.0.0.1:8000"]
    # For a service with an API key:
    # authorization:
    #   credentials_file: /etc/prometheus/rlserve-api-key
