# Callers reach `front`, which checks and decodes each request, keeps the query history and serves /metrics.
# TF Serving, in the same pod, batches and computes. Redis shares the history between the pods.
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
        prometheus.io/path: /metrics
    spec:
      terminationGracePeriodSeconds: 45
      containers:
        - name: front
          image: guard-front:1 # built from front.Dockerfile
          args: ["--upstream=127.0.0.1:8510", "--history=redis://guard-history:6379/0"]
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: http, containerPort: 8501}
          resources:
            requests: {cpu: "1", memory: 1536Mi}
            limits: {memory: 4Gi}
          startupProbe:
            httpGet: {path: /metrics, port: http}
            periodSeconds: 5
            failureThreshold: 60
          readinessProbe: # fails while TF Serving or Redis cannot answer
            grpc: {port: 8500}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /metrics, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop: # lets the Service drop this pod before the server stops
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
        - name: tf-serving
          image: guard:1 # built from Dockerfile
          args: ["--port=8510", "--enable_batching=true", "--batching_parameters_file=/config/batching.config"]
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 4Gi}
          startupProbe:
            tcpSocket: {port: 8510}
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            tcpSocket: {port: 8510}
          lifecycle:
            preStop: # TF Serving dies at once on SIGTERM, so it waits until `front` has finished
              exec: {command: [sleep, "40"]}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
      volumes:
        - {name: tmp, emptyDir: {}}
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
---
# TF Serving listens on all addresses. A caller who reached it would bypass the history, and could fail a batch.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: guard
spec:
  podSelector:
    matchLabels: {app: guard}
  ingress:
    - ports: [{port: 8500}, {port: 8501}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: guard-history
spec:
  replicas: 1
  strategy: {type: Recreate} # two at once would split the history
  selector:
    matchLabels: {app: guard-history}
  template:
    metadata:
      labels: {app: guard-history}
    spec:
      containers:
        - name: redis
          image: redis:7
          # When it is full it refuses entries, and requests fail. It never drops the history in silence.
          args: ["--save", "", "--maxmemory", "768mb", "--maxmemory-policy", "noeviction"]
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 1Gi}
          readinessProbe:
            tcpSocket: {port: 6379}
          securityContext:
            runAsUser: 999
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
---
apiVersion: v1
kind: Service
metadata:
  name: guard-history
spec:
  selector: {app: guard-history}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: guard-history
spec:
  podSelector:
    matchLabels: {app: guard-history}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: guard}
      ports: [{port: 6379}]
