{{/* An upgrade with --reuse-values sees nothing of values.yaml's `batch`, so its defaults are here too. */}}
{{- define "gpupoold.batchSize" }}{{ (.Values.batch.persistence).size | default "20Gi" }}{{ end }}

{{- define "gpupoold.batch" }}
{{- $size := include "gpupoold.batchSize" . }}
{{- $units := dict "M" 1e6 "G" 1e9 "T" 1e12 "Mi" 0x1p20 "Gi" 0x1p30 "Ti" 0x1p40 }}
{{- $bytes := mulf (regexFind "[0-9.]+" $size) (get $units (regexFind "[A-Z]i?" $size)) }}
resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 512Mi}
port: {name: http, containerPort: 8000}
keys: true
service: {type: ClusterIP, port: 8000}
securityContext:
  # A new volume belongs to root. A platform that assigns the user assigns this group too.
  {{- with (.Values.podSecurityContext).runAsUser }}
  fsGroup: {{ int64 . }}
  {{- end }}
  # Or each start would open the private data directory to that group.
  fsGroupChangePolicy: OnRootMismatch
args:
  - batch
  - serve
  - --listen=:8000
  - --data-dir=/var/lib/gpupoold/batch
  - --max-size={{ mulf $bytes 0.9 | int64 }}
  - --gateway-url=http://gpupoold-gateway.{{ .Release.Namespace }}.svc:{{ .Values.gateway.service.port }}/v1
volumes:
  - name: data
    persistentVolumeClaim:
      claimName: {{ (.Values.batch.persistence).existingClaim | default "gpupoold-batch" | quote }}
volumeMounts:
  - {name: data, mountPath: /var/lib/gpupoold}
{{- end }}

{{- if (.Values.batch).enabled }}
{{- if not .Values.gateway.enabled }}{{ fail "batch.enabled needs gateway.enabled, since the gateway serves its API and its requests" }}{{ end }}
{{ include "gpupoold.deployment" (dict "root" $ "component" "batch" "own" (include "gpupoold.batch" $)) }}
{{- if not (.Values.batch.persistence).existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "gpupoold.metadata" (list $ "batch") | nindent 2 }}
  # It holds users' files and results.
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  accessModes: [ReadWriteOnce]
  {{- with (.Values.batch.persistence).storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ include "gpupoold.batchSize" . }}}
{{- end }}
{{- end }}
