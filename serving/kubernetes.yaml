apiVersion: apps/v1
kind: Deployment
metadata:
  name: guard
spec:
  replicas: 2
  selector:
    matchLabels: {app: guard}
  template:
    metadata:
      labels: {app: guard}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8501"
        prometheus.io/path: /monitoring/prometheus/metrics
    spec:
      containers:
        - name: guard
          image: guard:1 # built from the Dockerfile beside this file
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: http, containerPort: 8501}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 4Gi}
          # The status page answers 200 while a version loads. The metadata page waits until one can serve.
          startupProbe:
            httpGet: {path: /v1/models/guard/metadata, port: http}
            periodSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /v1/models/guard/metadata, port: http}
          livenessProbe:
            tcpSocket: {port: grpc}
          lifecycle:
            preStop: # lets the Service drop this pod before the server stops
              exec: {command: [sleep, "10"]}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
---
apiVersion: v1
kind: Service
metadata:
  name: guard
spec:
  selector: {app: guard}
  ports:
    - {name: grpc, port: 8500, targetPort: grpc}
    - {name: http, port: 8501, targetPort: http}
