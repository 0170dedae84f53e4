# A small pretrained model on the CPU, reachable from this machine only.
#   ray get-auth-token --generate > /dev/null
#   ray start --head && serve deploy configs/serve/laptop.yaml
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1
  port: 8000
logging_config:
  enable_access_log: false
applications:
  - name: rlserve
    route_prefix: /
    import_path: rlserve.serving.app:build
    args:
      model: google/ddpm-cifar10-32
      replicas: 1
      gpus_per_replica: 0
