{{- /* None for borrowers: kube-scheduler would spare them, and evict a tenant instead. */}}
{{- range $component := list "operator" "gateway" }}
{{- $chosen := get $.Values $component }}
{{- $budget := $chosen.podDisruptionBudget | default dict }}
{{- if and $chosen.enabled $budget.enabled (gt (int $chosen.replicas) 1) (not $chosen.dryRun) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "gpupoold.metadata" (list $ $component) | nindent 2 }}
spec:
  maxUnavailable: {{ $budget.maxUnavailable | default 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {{- include "gpupoold.podsOf" (list $ $component) | nindent 4 }}
{{- end }}
{{- end }}
