# One to eight GPU replicas. A replica's weights take 15.2 GiB of a 24 GB GPU.
# Needs KubeRay 1.5.1 or later, a storage class with ReadWriteMany, the image from docker/Dockerfile in a place that
# the nodes pull from, and a key:
#   kubectl create secret generic rlserve --from-literal=RLSERVE_API_KEY=... --from-literal=HF_TOKEN=...
#   kubectl apply -f configs/kuberay/rayservice.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rlserve-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 50Gi
---
# The Hugging Face cache, which all pods share so that a model is downloaded once.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rlserve-models
spec:
  accessModes: [ReadWriteMany]  # add storageClassName if the default class lacks this
  resources:
    requests:
      storage: 100Gi
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: rlserve
spec:
  # One publisher owns the state folder, so a second cluster can't start beside the first.
  upgradeStrategy:
    type: None
  serveConfigV2: |
    proxy_location: EveryNode  # KubeRay probes the proxy to decide that a worker pod is ready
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
          max_replicas: 8
          gpus_per_replica: 1
          cpus_per_replica: 4
          threads: 4
          dtype: bfloat16
          state_dir: /state
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # Ray doesn't start without a token, and only with this does KubeRay make one
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          containers:
            - name: head
              image: rlserve:cuda
              envFrom:
                - secretRef: {name: rlserve}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: state, mountPath: /state}
                - {name: models, mountPath: /home/rlserve/.cache}
          volumes:
            - name: state
              persistentVolumeClaim: {claimName: rlserve-state}
            - name: models
              persistentVolumeClaim: {claimName: rlserve-models}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
            containers:
              - name: worker
                image: rlserve:cuda
                envFrom:
                  - secretRef: {name: rlserve}
                resources:
                  requests: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - {name: models, mountPath: /home/rlserve/.cache}
            volumes:
              - name: models
                persistentVolumeClaim: {claimName: rlserve-models}
