{{- define "gpupoold.operator" }}
{{- with .Values.operator }}
args:
  - run
  - --lease-duration={{ .leaseDuration }}
  {{- if .dryRun }}
  - --dry-run
  {{- else if $.Values.gateway.enabled }}
  - --gateway-metrics=gpupoold-gateway-metrics.{{ $.Release.Namespace }}.svc:8080
  {{- end }}
{{- with .controlPlane }}
{{- if .url }}
  - {{ print "--control-plane-url=" .url | quote }}
  - --control-plane-token-file=/etc/gpupoold/control-plane/token
  - {{ print "--cluster-name=" (include "gpupoold.text" (list .clusterName "operator.controlPlane.clusterName")) | quote }}
  - --sync-interval={{ .syncInterval }}
  - --disconnect-timeout={{ .disconnectTimeout }}
  {{- range .allowModels }}
  - {{ print "--allow-model=" . | quote }}
  {{- end }}
  {{- if .caConfigMap }}
  - --control-plane-ca-file=/etc/gpupoold/control-plane/ca.crt
  {{- end }}
volumes:
  - name: control-plane
    projected:
      sources:
        - secret: {name: {{ quote .tokenSecret }}, items: [{key: token, path: token}]}
        {{- with .caConfigMap }}
        - configMap: {name: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
        {{- end }}
volumeMounts:
  - {name: control-plane, mountPath: /etc/gpupoold/control-plane, readOnly: true}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- if .Values.operator.enabled }}
{{- if and .Values.operator.dryRun .Values.operator.controlPlane.url }}
{{- fail "operator.dryRun cannot be combined with operator.controlPlane.url" }}
{{- end }}
{{ include "gpupoold.deployment" (dict "root" $ "component" "operator" "own" (include "gpupoold.operator" $)) }}
{{- end }}
