apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpupoold.metadata" (list $ "settings") | nindent 2 }}
data:
  # Named to come before any overlay.
  00-chart.yaml: | {{- include "gpupoold.settings" $ | nindent 4 }}
