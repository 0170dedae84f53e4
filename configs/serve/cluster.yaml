# One to sixteen GPU replicas, following the load. A replica's weights take 15.2 GiB of a 24 GB GPU.
# Start Ray on every node with RLSERVE_API_KEY and the same RAY_AUTH_TOKEN set. This command needs that token too:
#   serve deploy configs/serve/cluster.yaml --address http://HEAD:8265
proxy_location: HeadOnly
http_options:
  host: 0.0.0.0
  port: 8000
logging_config:
  enable_access_log: false
applications:
  - name: rlserve
    route_prefix: /
    import_path: rlserve.serving.app:build
    args:
      model: stabilityai/stable-diffusion-3.5-medium
      replicas: 1
      max_replicas: 16
      gpus_per_replica: 1  # said outright: the cluster may have no GPU node yet
      cpus_per_replica: 4
      threads: 4
      dtype: bfloat16
      state_dir: /var/lib/rlserve  # on the head node, where the publisher runs; Ray's user must be able to write it
