groups:
  - name: rlserve
    rules:
      - alert: RlserveDown
        expr: up{job="rlserve"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gives no metrics: it is down, or the API key is wrong"

      # Short, because a replica that stays silent for 30 s leaves the status. The next alert then takes over.
      - alert: RlserveReplicaLagging
        expr: rlserve_replica_lag > 0
        for: 15s
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.rank }} of {{ $labels.application }} is {{ $value }} publishes behind"

      - alert: RlserveReplicasMissing
        expr: sum without (state) (rlserve_replicas{state=~"ready|asleep"}) < rlserve_replicas_wanted
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.application }} has only {{ $value }} replicas that can serve"

      - alert: RlserveAdapterUnchanged
        expr: rlserve_adapter_unchanged == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The newest {{ $labels.adapter }} has the weights of the version before: its trainer isn't learning"

      - alert: RlserveAdapterUnusable
        expr: rlserve_adapter_unusable == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The newest {{ $labels.adapter }} is gone or damaged: its requests fail until it is published again"

      # An adapter that was loaded once and left alone isn't stalled.
      - alert: RlserveAdapterStalled
        expr: time() - rlserve_adapter_published_timestamp_seconds > 1800 and changes(rlserve_adapter_version[3h]) > 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.adapter }} was being trained, and has had no new version for 30 minutes"

      - alert: RlservePublishesRefused
        expr: increase(rlserve_publishes_refused_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.application }} refused a publish; the Publisher's log says why"

      - alert: RlserveSamplesFailing
        expr: rate(rlserve_samples_total{outcome!="answered"}[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Samples of {{ $labels.application }} keep being counted as {{ $labels.outcome }}"
