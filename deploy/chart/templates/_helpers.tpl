{{/* Names are fixed, since a node can have only one agent. */}}
{{- define "dataplane.selector" -}}
app.kubernetes.io/name: dataplane-agent
{{- end }}

{{- define "dataplane.metadata" -}}
name: dataplane-agent
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- merge (include "dataplane.selector" . | fromYaml) (.labels | default dict) | toYaml | nindent 2 }}
{{- end }}

{{/* A value as the agent reads it. Helm would print a million as 1e+06, and the kubelet would expand $(NAME). */}}
{{- define "dataplane.text" -}}
{{- if kindIs "slice" . }}{{ join "," . | replace "$" "$$" }}
{{- else if kindIs "float64" . }}{{ int64 . }}
{{- else }}{{ toString . | replace "$" "$$" }}
{{- end }}
{{- end }}
