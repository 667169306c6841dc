# A fleet on Kubernetes; see docs/operating/deploying.md. Its address is the service's name: envfarm.
apiVersion: v1
kind: Secret
metadata:
  name: envfarm
type: Opaque
# No token is kept in this file. The pods wait until the secret has the key `token`.
---
apiVersion: v1
kind: Service
metadata:
  name: envfarm
spec:
  # Headless: the name has a record for each ready pod, and clients choose among them. A load balancer
  # would send a lease's calls to pods that know nothing of it.
  clusterIP: None
  selector:
    app.kubernetes.io/name: envfarm
  ports:
    - name: farm
      port: 20099
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: envfarm
spec:
  replicas: 4
  strategy:
    rollingUpdate:
      maxUnavailable: 0 # the envs of a pod that leaves need somewhere to go
  selector:
    matchLabels:
      app.kubernetes.io/name: envfarm
  template:
    metadata:
      labels:
        app.kubernetes.io/name: envfarm
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a service named `farm` would set FARM_PORT
      terminationGracePeriodSeconds: 300 # longer than an episode
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: farm
          image: envfarm:0.2.0 # built from the Dockerfile, and pushed where your nodes can pull it
          args: [serve, --log-format=json]
          env:
            - name: FARM_TOKEN
              valueFrom:
                secretKeyRef:
                  name: envfarm
                  key: token
          ports:
            - name: farm
              containerPort: 20099
          resources: # the farm counts its cores by the limit
            requests:
              cpu: "8"
              memory: 16Gi
            limits:
              cpu: "8"
              memory: 16Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          startupProbe:
            exec:
              command: [farm-service, ping]
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 120
          readinessProbe: # a pod that can start no worker leaves the service's name, and keeps its episodes
            exec:
              command: [farm-service, ping, --ready]
            timeoutSeconds: 15
            periodSeconds: 15
            failureThreshold: 2
          livenessProbe: # patient, since a new container has none of the old one's workers
            exec:
              command: [farm-service, ping]
            timeoutSeconds: 10
            periodSeconds: 30
            failureThreshold: 5
          lifecycle:
            preStop:
              exec:
                command: [farm-service, drain, --wait]
