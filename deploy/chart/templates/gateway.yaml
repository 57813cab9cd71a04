{{- define "gpupoold.gateway" }}
port: {name: http, containerPort: 8000}
keys: true
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
# Requests keep arriving until every node has dropped this pod from the Service.
lifecycle: {preStop: {sleep: {seconds: 5}}}
{{- end }}
{{- with .Values.gateway.redis }}
{{- /* These errors are not the schema's, which would quote the URL. */}}
{{- if and .url .secret }}
{{- fail "gateway.redis.url cannot be combined with gateway.redis.secret" }}
{{- else if .secret }}
env: [{name: GPUPOOLD_REDIS_URL, valueFrom: {secretKeyRef: {name: {{ quote .secret }}, key: url}}}]
{{- else if regexMatch `^(redis|valkey)s?://[-A-Za-z0-9._:\[\]]+(/[0-9]*)?$` (.url | default "") }}
env: [{name: GPUPOOLD_REDIS_URL, value: {{ quote .url }}}]
{{- else if .url }}
{{- fail "gateway.redis.url must be a URL such as redis://valkey:6379. One with a password goes in gateway.redis.secret" }}
{{- end }}
{{- end }}
args:
  - gateway
  - --listen=:8000
{{- if (.Values.batch).enabled }}
  - --batch-url=http://gpupoold-batch.{{ .Release.Namespace }}.svc:8000/v1
{{- end }}
{{- end }}

{{- if .Values.gateway.enabled }}
{{ include "gpupoold.deployment" (dict "root" $ "component" "gateway" "own" (include "gpupoold.gateway" $)) }}
{{- end }}
