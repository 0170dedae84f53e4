apiVersion: 1
providers:
  - name: rlserve
    type: file
    options:
      path: /etc/grafana/dashboards
