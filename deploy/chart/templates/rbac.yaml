apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "dataplane.metadata" (dict "root" .) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: dataplane-agent
  labels:
    {{- include "dataplane.selector" . | nindent 4 }}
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
    {{- include "dataplane.selector" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: dataplane-agent}
subjects:
  - {kind: ServiceAccount, name: dataplane-agent, namespace: {{ .Release.Namespace | quote }}}
