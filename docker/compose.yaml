# RLSERVE_API_KEY=... GRAFANA_PASSWORD=... docker compose -f docker/compose.yaml up --build
# For GPUs, add: -f docker/compose.gpu.yaml
name: rlserve

services:
  rlserve:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
    command: ["${MODEL:-google/ddpm-cifar10-32}", "--replicas", "${REPLICAS:-1}"]
    environment:
      RLSERVE_API_KEY: ${RLSERVE_API_KEY:?choose an API key}
      RLSERVE_GENERATE_KEY:
      HF_TOKEN:
    init: true
    shm_size: 16gb  # Ray's object store, which may go on disk with less than 10 GB
    stop_grace_period: 1m
    restart: unless-stopped
    ports: ["127.0.0.1:8000:8000"]
    volumes:
      - state:/state
      - models:/home/rlserve/.cache  # so that a model is downloaded once

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [api-key]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../configs/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's admin}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/rlserve.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/rlserve.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/rlserve.yml:ro
      - ../configs/monitoring/grafana.json:/etc/grafana/dashboards/rlserve.json:ro

secrets:
  api-key:
    environment: RLSERVE_API_KEY

volumes:
  state:
  models:
  prometheus:
