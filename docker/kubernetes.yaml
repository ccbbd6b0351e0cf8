# For CPU nodes, use the cpu image, and delete runtimeClassName and nvidia.com/gpu.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: draftline
spec:
  replicas: 2
  selector:
    matchLabels: {app: draftline}
  strategy:
    # An extra pod would wait for ever for a GPU that an old one holds.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app: draftline}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      runtimeClassName: nvidia
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 600
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: draftline
          image: draftline:tensorrt
          imagePullPolicy: IfNotPresent
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: DRAFTLINE_API_KEY
              valueFrom:
                secretKeyRef: {name: draftline, key: api-key}
          resources:
            requests: {cpu: "2", memory: 6Gi}
            # The cache is sized from this limit. With none, it would count on the node's memory.
            limits: {memory: 6Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # The first start builds engines, and gets 30 minutes.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Requests keep coming until every node hears that the pod is stopping.
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: bundle, mountPath: /bundle, readOnly: true}
            - {name: engines, mountPath: /var/cache/draftline}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: bundle
          hostPath: {path: /srv/draftline/bundle, type: Directory}
        # Engines suit one GPU, so each node keeps its own. User 10001 must own the folder.
        - name: engines
          hostPath: {path: /var/cache/draftline, type: Directory}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: draftline
spec:
  selector: {app: draftline}
  # A conversation stays warm only on the replica that served it.
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: draftline
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: draftline}
