# RBAC can grant the write to Nodes' status only for all Nodes and all fields, and deletion only for all Pods.
# This narrows both.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: dataplane-agent
  labels:
    {{- include "dataplane.selector" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], operations: [UPDATE], resources: [nodes, nodes/status]}
      - {apiGroups: [""], apiVersions: ["*"], operations: [DELETE], resources: [pods]}
  matchConditions:
    - name: by-the-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:dataplane-agent'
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
    {{- include "dataplane.selector" . | nindent 4 }}
spec:
  policyName: dataplane-agent
  validationActions: [Deny]
