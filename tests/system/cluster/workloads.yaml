apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: default}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      terminationGracePeriodSeconds: 1
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: web}}}
      containers:
        - name: web
          image: localhost/lab-workload:1
          command: [busybox, sh, -c, "busybox mkdir -p /www; busybox hostname >/www/index.html; exec busybox httpd -f -h /www"]
          ports: [{containerPort: 80, hostPort: 8000}]
          readinessProbe: {httpGet: {port: 80}, periodSeconds: 2, timeoutSeconds: 10}
          livenessProbe: {tcpSocket: {port: 80}, periodSeconds: 5, timeoutSeconds: 10}
---
# The tests answer on 8080 themselves, from inside the pods' network namespaces.
apiVersion: v1
kind: Service
metadata: {name: web, namespace: default}
spec:
  type: NodePort
  ipFamilyPolicy: RequireDualStack
  clusterIP: 10.96.0.80
  clusterIPs: [10.96.0.80, "fd00:10:96::80"]
  selector: {app: web}
  ports:
    - {name: http, port: 80}
    - {name: tcp, port: 8080, nodePort: 30080}
    - {name: udp, port: 8080, nodePort: 30080, protocol: UDP}
---
# For their health checks. The second has an endpoint on only one node.
apiVersion: v1
kind: Service
metadata: {name: web-balanced, namespace: default}
spec:
  type: LoadBalancer
  ipFamilyPolicy: RequireDualStack
  externalTrafficPolicy: Local
  healthCheckNodePort: 32701
  selector: {app: web}
  ports: [{port: 80, nodePort: 30081}]
---
apiVersion: v1
kind: Service
metadata: {name: client-balanced, namespace: default}
spec:
  type: LoadBalancer
  ipFamilyPolicy: RequireDualStack
  externalTrafficPolicy: Local
  healthCheckNodePort: 32702
  selector: {app: client}
  ports: [{port: 80, nodePort: 30082}]
---
apiVersion: v1
kind: Pod
metadata: {name: client, namespace: default, labels: {app: client}}
spec:
  terminationGracePeriodSeconds: 1
  nodeSelector: {kubernetes.io/hostname: n1}
  containers: [{name: client, image: "localhost/lab-workload:1"}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: coredns, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: coredns}
rules:
  - {apiGroups: ["", discovery.k8s.io], resources: [endpoints, endpointslices, namespaces, services], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: coredns}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: coredns}
subjects: [{kind: ServiceAccount, name: coredns, namespace: kube-system}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: coredns, namespace: kube-system}
data:
  Corefile: |
    . {
        errors
        ready
        kubernetes cluster.local
        hosts {
            203.0.113.10 api.example.test
            2001:db8::10 api.example.test
            fallthrough
        }
    }
---
# It reaches the API server through the Service `kubernetes`, which only the agent carries.
apiVersion: apps/v1
kind: Deployment
metadata: {name: coredns, namespace: kube-system}
spec:
  selector: {matchLabels: {app: coredns}}
  template:
    metadata: {labels: {app: coredns}}
    spec:
      serviceAccountName: coredns
      terminationGracePeriodSeconds: 1
      nodeSelector: {kubernetes.io/hostname: n2}
      containers:
        - name: coredns
          image: localhost/lab-workload:1
          command: [coredns, -conf, /etc/coredns/Corefile]
          readinessProbe: {httpGet: {path: /ready, port: 8181}, periodSeconds: 2, timeoutSeconds: 10}
          volumeMounts: [{name: config, mountPath: /etc/coredns}]
      volumes: [{name: config, configMap: {name: coredns}}]
---
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system}
spec:
  clusterIP: 10.96.0.10
  selector: {app: coredns}
  ports: [{name: udp, port: 53, protocol: UDP}, {name: tcp, port: 53}]
