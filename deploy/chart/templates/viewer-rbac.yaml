# The rights that users of `kubectl dataplane` need. Nobody is bound to these roles.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: dataplane-agent-viewer
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "dataplane.selector" . | nindent 4 }}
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
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "dataplane.selector" . | nindent 4 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [dataplane-agent]
    verbs: [capture]
