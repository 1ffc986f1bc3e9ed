# First: kubectl create secret generic despina --from-literal=api-key=...
apiVersion: apps/v1
kind: Deployment
metadata: {name: despina}
spec:
  replicas: 1
  selector:
    matchLabels: {app: despina}
  template:
    metadata:
      labels: {app: despina}
    spec:
      terminationGracePeriodSeconds: 75  # More than the pause and the drain together.
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: despina
          image: despina:0.1.0  # Built from the Dockerfile, and pushed to your registry.
          args:
            - serve
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --host=0.0.0.0
            - --device=cuda  # Without a usable GPU it fails, and does not serve from the CPU.
            - --log-format=json
            - --drain-seconds=60
          env:
            - name: DESPINA_API_KEY
              valueFrom:
                secretKeyRef: {name: despina, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: cache, mountPath: /cache}
          startupProbe:  # The ports open once the model is downloaded and loaded.
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
          livenessProbe:  # Of the server alone, which restarts its engines by itself.
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:  # Until the service has stopped sending requests here.
              exec: {command: [sleep, "5"]}
      volumes:
        - name: cache  # A persistent volume would keep the weights and the compiled kernels.
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata: {name: despina}
spec:
  selector: {app: despina}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001}
    - {name: metrics, port: 8002}
