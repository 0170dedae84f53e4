global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: rlserve
    static_configs:
      - targets: ["rlserve:8000"]
    authorization:
      credentials_file: /run/secrets/api-key
