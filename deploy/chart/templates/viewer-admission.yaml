# Keeps a user of `kubectl dataplane` to the one command that the plugin runs in the agents' pods.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: dataplane-agent-viewer
  labels:
    {{- include "dataplane.selector" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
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
    {{- include "dataplane.selector" . | nindent 4 }}
spec:
  policyName: dataplane-agent-viewer
  validationActions: [Deny]
