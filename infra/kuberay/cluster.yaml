# A cluster that autoscales from 0 to 16 GPU workers. It needs KubeRay 1.7, your copy of the image,
# and three secrets that docs/deployment.md describes.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: mmtlab
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: mmtlab-ray}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        restartPolicy: Never
        containers:
          - name: head
            image: registry.example.org/mmtlab:VERSION
            env:
              - {name: NVIDIA_VISIBLE_DEVICES, value: void}  # it may share a node with GPU pods
            envFrom:
              - secretRef: {name: mmtlab-s3}
              - secretRef: {name: mmtlab-mlflow}
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 16
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: registry.example.org/mmtlab:VERSION
              envFrom:
                - secretRef: {name: mmtlab-s3}
              resources:
                requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
