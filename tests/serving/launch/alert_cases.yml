# For `promtool test rules`: each alert fires for its fault, and not for the healthy series beside it.
rule_files: [../../../configs/monitoring/alerts.yml]
evaluation_interval: 15s
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="rlserve", instance="a"}', values: 0x60}
      - {series: 'up{job="rlserve", instance="b"}', values: 1x60}
      - {series: 'rlserve_replica_lag{rank="0"}', values: 0x60}
      - {series: 'rlserve_replica_lag{rank="1"}', values: 2x60}
      - {series: 'rlserve_replicas{application="a", state="ready"}', values: 1x60}
      - {series: 'rlserve_replicas{application="a", state="failed"}', values: 1x60}
      - {series: 'rlserve_replicas{application="b", state="asleep"}', values: 2x60}
      - {series: 'rlserve_replicas_wanted{application="a"}', values: 2x60}
      - {series: 'rlserve_replicas_wanted{application="b"}', values: 2x60}
      - {series: 'rlserve_adapter_unchanged{adapter="frozen"}', values: 1x60}
      - {series: 'rlserve_adapter_unchanged{adapter="learning"}', values: 0x60}
      - {series: 'rlserve_adapter_unusable{adapter="gone"}', values: 1x60}
      - {series: 'rlserve_adapter_unusable{adapter="learning"}', values: 0x60}
      - {series: 'rlserve_adapter_version{adapter="learning"}', values: 1+1x60}
      - {series: 'rlserve_adapter_published_timestamp_seconds{adapter="learning"}', values: 0+60x60}
      - {series: 'rlserve_adapter_version{adapter="stopped"}', values: 1+1x5 6x55}
      - {series: 'rlserve_adapter_published_timestamp_seconds{adapter="stopped"}', values: 0+60x5 300x55}
      - {series: 'rlserve_adapter_version{adapter="static"}', values: 1x60}
      - {series: 'rlserve_adapter_published_timestamp_seconds{adapter="static"}', values: 0x60}
      - {series: 'rlserve_publishes_refused_total{application="a"}', values: 0x45 1x15}
      - {series: 'rlserve_publishes_refused_total{application="b"}', values: 3x60}
      - {series: 'rlserve_samples_total{outcome="failed"}', values: 0+8x60}
      - {series: 'rlserve_samples_total{outcome="answered"}', values: 0+8x60}
    promql_expr_test:
      - expr: count by (alertname, instance, rank, application, adapter, outcome) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="RlserveDown", instance="a"}', value: 1}
          - {labels: '{alertname="RlserveReplicaLagging", rank="1"}', value: 1}
          - {labels: '{alertname="RlserveReplicasMissing", application="a"}', value: 1}
          - {labels: '{alertname="RlserveAdapterUnchanged", adapter="frozen"}', value: 1}
          - {labels: '{alertname="RlserveAdapterUnusable", adapter="gone"}', value: 1}
          - {labels: '{alertname="RlserveAdapterStalled", adapter="stopped"}', value: 1}
          - {labels: '{alertname="RlservePublishesRefused", application="a"}', value: 1}
          - {labels: '{alertname="RlserveSamplesFailing", outcome="failed"}', value: 1}
