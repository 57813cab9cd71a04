{{/*
A cluster has one gpupoold, so names do not depend on the release.
Each template here takes (list $ COMPONENT).
*/}}

{{- define "gpupoold.selector" -}}
app.kubernetes.io/name: gpupoold
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{/* A label selector that matches no borrower, whatever labels its template gives it. */}}
{{- define "gpupoold.podsOf" -}}
matchLabels: {{- include "gpupoold.selector" . | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/managed-by, operator: NotIn, values: [gpupoold]}
{{- end }}

{{- define "gpupoold.commonLabels" -}}
{{ include "gpupoold.textMap" (list (first .).Values.commonLabels "commonLabels") }}
{{- end }}

{{- define "gpupoold.ownLabels" -}}
{{- $root := first . -}}
{{ include "gpupoold.selector" . }}
app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
{{- end }}

{{/* May also take an object's own labels, as YAML. They win over the common ones, but not ours. */}}
{{- define "gpupoold.labels" -}}
{{- $labels := include "gpupoold.commonLabels" . | fromYaml -}}
{{- range append (slice . 2) (include "gpupoold.ownLabels" .) -}}
{{- range $key, $value := fromYaml . }}{{ $_ := set $labels $key $value }}{{ end -}}
{{- end -}}
{{ toYaml $labels }}
{{- end }}

{{- define "gpupoold.clusterMetadata" -}}
name: gpupoold-{{ index . 1 }}
labels: {{- include "gpupoold.labels" . | nindent 2 }}
{{- end }}

{{- define "gpupoold.metadata" -}}
namespace: {{ (first .).Release.Namespace | quote }}
{{ include "gpupoold.clusterMetadata" . }}
{{- end }}

{{/* Gives a component's service account the role of the same name. Takes the role's kind too. */}}
{{- define "gpupoold.binding" -}}
{{- $kind := index . 2 -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- include (eq $kind "Role" | ternary "gpupoold.metadata" "gpupoold.clusterMetadata") (initial .) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: gpupoold-{{ index . 1 }}}
subjects:
  - {kind: ServiceAccount, name: gpupoold-{{ index . 1 }}, namespace: {{ (first .).Release.Namespace | quote }}}
{{- end }}
