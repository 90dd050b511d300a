# Three pods of two ranks each. When a pod is lost the others go on, and its replacement joins them.
#
#     kubectl create secret generic train --from-literal=token=$(openssl rand -hex 16)
#     kubectl apply -f job.yaml
#
# The Service gives the pods their names: train-0.train, train-1.train and so on.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  backoffLimit: 10
  # Wait for a pod to end before replacing it, so that two never have one index.
  podReplacementPolicy: Failed
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: example.com/your-image  # with aiocomm and train.py
          command:
            - aiocomm
            - run
            - --nnodes=3
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - --nproc-per-node=2
            - --on-failure=respawn
            - train.py
          env:
            - name: AIOCOMM_TOKEN
              valueFrom:
                secretKeyRef:
                  name: train
                  key: token
          resources:
            limits:
              cpu: 4
              memory: 8Gi
