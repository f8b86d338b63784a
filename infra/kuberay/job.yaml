# One sweep, on the cluster of cluster.yaml. To resume a failed one, delete it and apply it again.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: mmtlab-sweep
spec:
  clusterSelector:
    ray.io/cluster: mmtlab
  entrypoint: >-
    mmtlab sweep --data s3://BUCKET/multi30k --images s3://BUCKET/flickr30k-images
    --missing-images drop --out s3://BUCKET/runs/en-de --max-workers 16
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: submit
          image: registry.example.org/mmtlab:VERSION
          env:
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: mmtlab-ray, key: auth_token}
