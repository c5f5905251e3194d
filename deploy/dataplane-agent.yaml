# Rendered from deploy/chart by `make manifest`.
---
# RBAC can grant the write to Nodes' status only for all Nodes and all fields, and deletion only for all Pods.
# This narrows both.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: dataplane-agent
  labels:
    app.kubernetes.io/name: dataplane-agent
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [UPDATE], resources: [nodes, nodes/status]}
      - {apiGroups: [""], apiVersions: ["*"], operations: [DELETE], resources: [pods]}
  matchConditions:
    - name: by-the-agent
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:dataplane-agent'
  variables:
    - {name: deletesPod, expression: "request.operation == 'DELETE'"}
    - {name: before, expression: dyn(oldObject)}
    - {name: after, expression: dyn(object)}
    - {name: conditionsBefore, expression: "variables.before.status.?conditions.orValue([])"}
    - {name: conditionsAfter, expression: "variables.after.status.?conditions.orValue([])"}
    - {name: annotationsBefore, expression: "variables.before.metadata.?annotations.orValue({})"}
    - {name: annotationsAfter, expression: "variables.after.metadata.?annotations.orValue({})"}
    - name: ownAnnotations
      expression: "['dataplane-agent/encryption', 'dataplane-agent/wireguard-port', 'dataplane-agent/wireguard-public-key']"
    # The fields of each part that may differ. Any other must not, those of later Kubernetes releases included.
    - name: writable
      expression: "{'metadata': ['annotations', 'managedFields'], 'spec': [], 'status': ['conditions']}"
  validations:
    - reason: Forbidden
      message: dataplane-agent may write only to the Node that its token is bound to, and delete only its Pods
      expression: >-
        has(request.userInfo.extra) && 'authentication.kubernetes.io/node-name' in request.userInfo.extra &&
        request.userInfo.extra['authentication.kubernetes.io/node-name'] ==
        [variables.deletesPod ? variables.before.spec.?nodeName.orValue('') : request.name]
    - reason: Forbidden
      message: dataplane-agent may delete only Pods that have a controller and are on the pod network
      expression: >-
        !variables.deletesPod || !variables.before.spec.?hostNetwork.orValue(false) &&
        variables.before.metadata.?ownerReferences.orValue([]).exists(owner,
          owner.?controller.orValue(false) && owner.kind != 'Node')
    - reason: Forbidden
      message: dataplane-agent may change only the Node's conditions and annotations
      expression: >-
        variables.deletesPod ||
        variables.writable.all(part, [variables.before[part], variables.after[part]].all(fields, fields.all(field,
          field in variables.writable[part] ||
          field in variables.before[part] && field in variables.after[part] &&
          variables.before[part][field] == variables.after[part][field])))
    - reason: Forbidden
      message: dataplane-agent may change only the annotations that publish its WireGuard key
      expression: >-
        variables.deletesPod ||
        [variables.annotationsBefore, variables.annotationsAfter].all(names, names.all(name,
          name in variables.ownAnnotations ||
          name in variables.annotationsBefore && name in variables.annotationsAfter &&
          variables.annotationsBefore[name] == variables.annotationsAfter[name]))
    - reason: Forbidden
      message: dataplane-agent may only set the condition NetworkUnavailable to False
      expression: >-
        variables.deletesPod ||
        variables.conditionsAfter.filter(each, each.type != 'NetworkUnavailable') ==
        variables.conditionsBefore.filter(each, each.type != 'NetworkUnavailable') &&
        variables.conditionsAfter.all(each, each.status == 'False' || each in variables.conditionsBefore)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: dataplane-agent
  labels:
    app.kubernetes.io/name: dataplane-agent
spec:
  policyName: dataplane-agent
  validationActions: [Deny]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: dataplane-agent
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: dataplane-agent
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dataplane-agent
  labels:
    app.kubernetes.io/name: dataplane-agent
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, pods, services]
    verbs: [list, watch]
  # For the condition NetworkUnavailable and the WireGuard key. The ValidatingAdmissionPolicy keeps this to those,
  # on the agent's own Node.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # For pods whose Node has come back with another pod CIDR. The same policy keeps this to the agent's own Node.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  # A faulty policy's Events live in its namespace, and a Node's in `default`.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  # Optional kinds of policy. The agent learns from their definitions whether the cluster has them.
  - apiGroups: [policy.networking.k8s.io]
    resources: [adminnetworkpolicies, baselineadminnetworkpolicies, clusternetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [k8s.cni.cncf.io]
    resources: [multi-networkpolicies]
    verbs: [list, watch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      - adminnetworkpolicies.policy.networking.k8s.io
      - baselineadminnetworkpolicies.policy.networking.k8s.io
      - clusternetworkpolicies.policy.networking.k8s.io
      - multi-networkpolicies.k8s.cni.cncf.io
    verbs: [list, watch]
  # Other networks' policies. The agent does not enforce them, and `dpctl doctor` says so if it finds any.
  - apiGroups: [cilium.io]
    resources: [ciliumclusterwidenetworkpolicies, ciliumnetworkpolicies]
    verbs: [list]
  - apiGroups: [crd.projectcalico.org]
    resources: [globalnetworkpolicies, networkpolicies]
    verbs: [list]
  - apiGroups: [crd.antrea.io]
    resources: [clusternetworkpolicies, networkpolicies]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: dataplane-agent
  labels:
    app.kubernetes.io/name: dataplane-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dataplane-agent}
subjects:
  - {kind: ServiceAccount, name: dataplane-agent, namespace: "kube-system"}
---
# Keeps a user of `kubectl dataplane` to the one command that the plugin runs in the agents' pods.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: dataplane-agent-viewer
  labels:
    app.kubernetes.io/name: dataplane-agent
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: "kube-system"}
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [CONNECT], resources: [pods/exec]}
  matchConditions:
    # One expression may cost no more than two checks.
    - name: by-a-viewer
      expression: >-
        authorizer.group('apps').resource('daemonsets').namespace(request.namespace).name('dataplane-agent')
          .check('inspect').allowed()
    # A wildcard includes our verb. Whoever may create pods here or change the agent can run anything in its
    # pods anyway, and is not narrowed.
    - name: not-by-an-administrator
      expression: >-
        !authorizer.group('').resource('pods').namespace(request.namespace).check('create').allowed() &&
        !authorizer.group('apps').resource('daemonsets').namespace(request.namespace).name('dataplane-agent')
          .check('update').allowed()
  variables:
    - {name: command, expression: "dyn(object).?command.orValue([])"}
  validations:
    - reason: Forbidden
      message: a viewer of dataplane-agent may only run `dpctl relay` in the agents' pods
      expression: >-
        request.name.matches('^dataplane-agent-[a-z0-9]{5}$') && dyn(object).?container.orValue('') == 'agent' &&
        variables.command in [['dpctl', 'relay'], ['dpctl', 'relay', '--capture']]
    - reason: Forbidden
      message: capturing packets takes the Role dataplane-agent-capture
      expression: >-
        !('--capture' in variables.command) ||
        authorizer.group('apps').resource('daemonsets').namespace(request.namespace).name('dataplane-agent')
          .check('capture').allowed()
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: dataplane-agent-viewer
  labels:
    app.kubernetes.io/name: dataplane-agent
spec:
  policyName: dataplane-agent-viewer
  validationActions: [Deny]
---
# The rights that users of `kubectl dataplane` need. Nobody is bound to these roles.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: dataplane-agent-viewer
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: dataplane-agent
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  # RBAC can grant this only for every pod and command. The ValidatingAdmissionPolicy narrows it.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # The API server has no such verb. It is how that policy knows a viewer.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [dataplane-agent]
    verbs: [inspect]
---
# Packets hold what pods say to each other, so capturing takes this role as well.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: dataplane-agent-capture
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: dataplane-agent
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [dataplane-agent]
    verbs: [capture]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: dataplane-agent
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: dataplane-agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: dataplane-agent
  updateStrategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
    type: RollingUpdate
  minReadySeconds: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: dataplane-agent
      annotations:
        kubectl.kubernetes.io/default-container: agent
    spec:
      serviceAccountName: dataplane-agent
      priorityClassName: "system-node-critical"
      hostNetwork: true
      dnsPolicy: Default # the cluster's DNS waits for this pod
      enableServiceLinks: false
      terminationGracePeriodSeconds: 25 # the agent waits up to 15 s for the pod that replaces it
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              # For migrating and uninstalling node by node.
              - matchExpressions:
                  - {key: dataplane-agent, operator: NotIn, values: [disabled]}
      tolerations:
        - operator: Exists
      initContainers:
        - name: prepare
          image: "localhost/dataplane-agent:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [python, -m, control.agent.prepare_pod, --host-root=/host, --pod-dir=/run/pod]
          args:
            - /etc/kubernetes/kubelet.conf
            - /var/lib/kubelet/kubeconfig
          resources:
            requests:
              cpu: 100m
              memory: 352Mi
          securityContext:
            privileged: true # Kubernetes lets no other container's mount reach the node
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: pod, mountPath: /run/pod}
      containers:
        # It declares no ports: on the node's network they would keep a roll's second pod from being scheduled.
        - name: agent
          image: "localhost/dataplane-agent:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [with-net-sysctls, dataplane-agent, --pod-dir=/run/pod]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # Empty until a cloud controller has given the Node an address. status.hostIP would fail the container.
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: DATAPLANE_METRICS_BIND_ADDRESS
              value: "[$(NODE_IP)]:19249"
            - name: DATAPLANE_METRICS_ON_NODE_ADDRESS
              value: "true"
          readinessProbe:
            exec: {command: [probe, /run/pod/probe.sock, /readyz]}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
          livenessProbe:
            exec: {command: [probe, /run/pod/probe.sock, /livez]}
            initialDelaySeconds: 30
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 100m
              memory: 352Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            capabilities:
              drop: [ALL]
              add:
                - DAC_OVERRIDE # writing in CNI folders that another user owns
                - FOWNER # replacing files there, if such a folder is sticky
                - NET_ADMIN # links, routes, tc, nftables and the network's sysctls
                - NET_RAW # reading legacy iptables; the probes of other nodes; the pings of `dpctl doctor`
                - SYS_ADMIN # entering pods' network namespaces; bpf(2); making /proc/sys/net writable
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            appArmorProfile: {type: Unconfined} # the default one forbids writing to /sys/fs/bpf and /proc/sys/net
            seLinuxOptions: {type: spc_t} # the node's folders below have the node's labels
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: HostToContainer}
            - {name: netns, mountPath: /var/run/netns, mountPropagation: HostToContainer}
            - {name: state, mountPath: /run/dataplane}
            - {name: cni-bin, mountPath: /opt/cni/bin}
            - {name: cni-conf, mountPath: /etc/cni/net.d}
            - {name: cni-data, mountPath: /var/lib/cni, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: pod, mountPath: /run/pod}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: host, hostPath: {path: /}}
        - {name: bpffs, hostPath: {path: /sys/fs/bpf}}
        - {name: netns, hostPath: {path: /var/run/netns, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /run/dataplane, type: DirectoryOrCreate}}
        - {name: cni-bin, hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}}
        - {name: cni-conf, hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}}
        - {name: cni-data, hostPath: {path: /var/lib/cni, type: DirectoryOrCreate}}
        - {name: xtables-lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}
        - {name: pod, emptyDir: {medium: Memory}}
        - {name: tmp, emptyDir: {}}
