# Nightly retraining, on the cluster of cluster.yaml. A plain CronJob, since KubeRay's RayCronJob
# is alpha and cannot forbid concurrent jobs.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: mmtlab-retrain
spec:
  schedule: "17 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: submit
              image: registry.example.org/mmtlab:VERSION
              env:
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: mmtlab-ray, key: auth_token}
              command: [ray, job, submit, "--address=http://mmtlab-head-svc:8265", --, sh, -c]
              # A refused model (status 3) is not a failure, and an alert reports it.
              args:
                - >-
                  mmtlab retrain --name en-de --sweep s3://BUCKET/runs/en-de
                  --data s3://BUCKET/multi30k --images s3://BUCKET/flickr30k-images
                  --gate test_2016_flickr --out s3://BUCKET/runs/retrain-en-de
                  || test $? -eq 3
