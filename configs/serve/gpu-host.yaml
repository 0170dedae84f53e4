# One host with a replica on each of four GPUs. It listens on every interface, so Ray must start with a key.
# A replica's weights take 15.2 GiB of a 24 GB GPU.
#   ray get-auth-token --generate > /dev/null
#   RLSERVE_API_KEY=... ray start --head && serve deploy configs/serve/gpu-host.yaml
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
      replicas: 4
      gpus_per_replica: 1
      dtype: bfloat16
      state_dir: ~/rlserve-state
