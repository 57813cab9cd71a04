{{- define "gpupoold.monitoringMetadata" -}}
{{- $labels := list (get (first .).Values.monitoring (last .)).labels (print "monitoring." (last .) ".labels") -}}
{{ include "gpupoold.metadata" (list (first .) "monitoring" (include "gpupoold.textMap" $labels)) }}
{{- end }}

{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "gpupoold.monitoringMetadata" (list $ "serviceMonitor") | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpupoold}
  endpoints:
    - {port: metrics, interval: {{ .interval }}}
{{- end }}
{{- end }}

{{- with .Values.monitoring.prometheusRule }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "gpupoold.monitoringMetadata" (list $ "prometheusRule") | nindent 2 }}
spec: {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}

{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpupoold.monitoringMetadata" (list $ "dashboard") | nindent 2 }}
data:
  gpupoold.json: | {{- $.Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
