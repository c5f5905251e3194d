apiVersion: v1
kind: Namespace
metadata: {name: shop}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: cart, namespace: shop}
spec:
  selector: {matchLabels: {part: cart}}
  template:
    metadata: {labels: {part: cart, release: first}}
    spec:
      terminationGracePeriodSeconds: 1
      nodeSelector: {kubernetes.io/hostname: n1}
      containers: [{name: cart, image: "localhost/lab-workload:1"}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: db, namespace: shop}
spec:
  selector: {matchLabels: {part: db}}
  template:
    metadata: {labels: {part: db, release: first}}
    spec:
      terminationGracePeriodSeconds: 1
      nodeSelector: {kubernetes.io/hostname: n2}
      containers:
        - name: db
          image: localhost/lab-workload:1
          command: [busybox, sh, -c, "busybox mkdir -p /www; echo db >/www/index.html; exec busybox httpd -f -h /www"]
          readinessProbe: {httpGet: {port: 80}, periodSeconds: 2, timeoutSeconds: 10}
---
apiVersion: v1
kind: Service
metadata: {name: db, namespace: shop}
spec:
  type: NodePort
  ipFamilyPolicy: RequireDualStack
  clusterIP: 10.96.0.81
  clusterIPs: [10.96.0.81, "fd00:10:96::81"]
  selector: {part: db}
  ports:
    - {name: http, port: 8000, targetPort: 80}
    - {name: tcp, port: 5432, targetPort: 8080, nodePort: 30090}
    - {name: udp, port: 5432, targetPort: 8080, nodePort: 30090, protocol: UDP}
