{{/*
The registry, pull secrets, proxy and certificate authorities. The operator gives them to borrowers,
in borrower/network.py. Each template here takes $.
*/}}

{{- define "gpupoold.registry" -}}
{{- with (.Values.global).imageRegistry -}}
{{- if not (regexMatch "^(localhost(/|$)|[^/]*[.:])" .) -}}
{{- fail (printf "global.imageRegistry must begin with a host that has a dot or a port: nodes would look for %s on Docker Hub" .) -}}
{{- end -}}
{{ trimSuffix "/" . }}
{{- end -}}
{{- end }}

{{- define "gpupoold.tag" -}}
{{- $tag := .Values.image.tag -}}
{{ include "gpupoold.text" (list (kindIs "invalid" $tag | ternary "" $tag) "image.tag") | default .Chart.AppVersion }}
{{- end }}

{{- define "gpupoold.image" -}}
{{- $repository := .Values.image.repository -}}
{{- with include "gpupoold.registry" . -}}
{{- $host := regexFind "^(localhost|[^/]*[.:][^/]*)/" $repository -}}
{{- if ne $host (regexFind "^[^/]*/" (print . "/")) -}}
{{- $repository = print . "/" (trimPrefix $host $repository) -}}
{{- end -}}
{{- end -}}
{{ $repository }}{{ with .Values.image.digest }}@{{ . }}{{ else }}:{{ include "gpupoold.tag" . }}{{ end }}
{{- end }}

{{/* Charts write each of global.imagePullSecrets as NAME or as {name: NAME}. */}}
{{- define "gpupoold.globalPullSecrets" -}}
{{- $names := list -}}
{{- range (.Values.global).imagePullSecrets -}}
{{- if kindIs "map" . }}{{ $names = append $names .name }}{{ else }}{{ $names = append $names . }}{{ end -}}
{{- end -}}
{{ uniq $names | toYaml }}
{{- end }}

{{/* What is set under `proxy`. These errors are not the schema's, which would quote the URL. */}}
{{- define "gpupoold.proxy" -}}
{{- $proxy := dict -}}
{{- range $key, $value := .Values.proxy }}{{ if $value }}{{ $_ := set $proxy $key $value }}{{ end }}{{ end -}}
{{- range $key, $url := pick $proxy "httpProxy" "httpsProxy" -}}
{{- if $proxy.secret -}}
{{- fail (printf "proxy.%s cannot be combined with proxy.secret" $key) -}}
{{- else if not (regexMatch `^https?://[-A-Za-z0-9._:\[\]]+/?$` $url) -}}
{{- fail (printf "proxy.%s must be a URL such as http://proxy.example.com:3128. One with a password goes in proxy.secret" $key) -}}
{{- end -}}
{{- end -}}
{{- if kindIs "string" $proxy.noProxy }}{{ $_ := set $proxy "noProxy" (regexFindAll "[^, ]+" $proxy.noProxy -1) }}{{ end -}}
{{ omit $proxy "noProxy" | empty | ternary dict $proxy | toYaml }}
{{- end }}

{{/* The variables of the components that call out, by their names in upper case. */}}
{{- define "gpupoold.networkVariables" -}}
{{- with include "gpupoold.proxy" . | fromYaml }}
{{- with .secret }}
HTTP_PROXY: {valueFrom: {secretKeyRef: {name: {{ quote . }}, key: HTTP_PROXY, optional: true}}}
HTTPS_PROXY: {valueFrom: {secretKeyRef: {name: {{ quote . }}, key: HTTPS_PROXY}}}
{{- end }}
{{- with .httpProxy }}
HTTP_PROXY: {value: {{ quote . }}}
{{- end }}
{{- with .httpsProxy }}
HTTPS_PROXY: {value: {{ quote . }}}
{{- end }}
{{- /* The kubelet fills in the API server's address. */}}
{{- $direct := list "localhost" "127.0.0.1" "::1" ".svc" ".cluster.local" "$(KUBERNETES_SERVICE_HOST)" }}
NO_PROXY: {value: {{ concat $direct (.noProxy | default list) | join "," | quote }}}
{{- end }}
{{- if (.Values.caBundle).configMap }}
SSL_CERT_FILE: {value: /etc/gpupoold/ca/ca.crt}
REQUESTS_CA_BUNDLE: {value: /etc/gpupoold/ca/ca.crt}  # for the exporter of traces
{{- end }}
{{- end }}

{{/* `settings`, over the operator.borrowers that follow from the other values. */}}
{{- define "gpupoold.settings" -}}
{{- $borrowers := dict -}}
{{- with include "gpupoold.registry" . }}{{ $_ := set $borrowers "imageRegistry" . }}{{ end -}}
{{- with include "gpupoold.globalPullSecrets" . | fromYamlArray }}{{ $_ := set $borrowers "imagePullSecrets" . }}{{ end -}}
{{- with include "gpupoold.proxy" . | fromYaml }}{{ $_ := set $borrowers "proxy" . }}{{ end -}}
{{- if (.Values.caBundle).configMap }}{{ $_ := set $borrowers "caBundle" .Values.caBundle }}{{ end -}}
{{- $settings := .Values.settings | default dict | deepCopy -}}
{{- if $borrowers -}}
{{- $operator := $settings.operator | default dict -}}
{{- range $key, $value := $operator.borrowers }}{{ $_ := set $borrowers $key $value }}{{ end -}}
{{- $_ := set $settings "operator" (set $operator "borrowers" $borrowers) -}}
{{- end -}}
{{ toYaml $settings }}
{{- end }}
