{{- /* With networkpolicy.yaml, every flow that gpupoold needs in a namespace that denies the rest. */}}

{{/*
The rules of networkPolicy.egress.NAME. If it is not set: any address, on port 443 and on the ports
of the proxy and of the URLs in VALUES. Takes (list $ NAME VALUES).
*/}}
{{- define "gpupoold.outside" -}}
{{- $values := (first .).Values -}}
{{- $name := index . 1 -}}
{{- $given := get ($values.networkPolicy.egress | default dict) $name -}}
{{- if kindIs "slice" $given -}}
{{ toYaml $given }}
{{- else if ($values.proxy).secret -}}
{{- fail (printf "networkPolicy.egress.%s must be set, since the chart cannot read the proxy's port from proxy.secret" $name) -}}
{{- else -}}
{{- $ports := list (dict "protocol" "TCP" "port" 443) -}}
{{- range regexFindAll `https?://[^/?#"\\ ]+` (list (last .) $values.proxy | toJson) -1 -}}
{{- $port := regexFind ":[0-9]+$" . | trimPrefix ":" | default (hasPrefix "https" . | ternary "443" "80") -}}
{{- $ports = append $ports (dict "protocol" "TCP" "port" (atoi $port)) -}}
{{- end -}}
{{- $redis := $values.gateway.redis | default dict -}}
{{- if and (eq $name "gateway") (or $redis.url $redis.secret) -}}
{{- $port := regexFind ":[0-9]+(/|$)" ($redis.url | default "") | trimAll ":/" | default (empty $redis.url | ternary $redis.port nil) | default 6379 -}}
{{- $ports = append $ports (dict "protocol" "TCP" "port" (int $port)) -}}
{{- end -}}
{{ list (dict "ports" (uniq $ports)) | toYaml }}
{{- end -}}
{{- end }}

{{- $policy := .Values.networkPolicy }}
{{- if $policy.defaultDeny }}
{{- if not $policy.enabled }}{{ fail "networkPolicy.defaultDeny needs networkPolicy.enabled" }}{{ end }}
{{- /* To any address by default: a node's DNS cache and the API server are no pods to select. */}}
{{- $egress := $policy.egress | default dict }}
{{- $dns := dig "dns" (fromYamlArray "[{ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}]}]") $egress }}
{{- $apiServer := dig "apiServer" (fromYamlArray "[{ports: [{protocol: TCP, port: 443}, {protocol: TCP, port: 6443}]}]") $egress }}

{{- range $component := list "operator" "gateway" "hub" "batch" }}
{{- $chosen := get $.Values $component | default dict }}
{{- if $chosen.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "gpupoold.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector: {{- include "gpupoold.podsOf" (list $ $component) | nindent 4 }}
  policyTypes: [Ingress, Egress]
  {{- if or $policy.scrapers (ne $component "operator") }}
  ingress:
    {{- with $policy.scrapers }}
    - ports: [{protocol: TCP, port: metrics}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- if eq $component "gateway" }}
    {{- if $.Values.operator.enabled }}
    - ports: [{protocol: TCP, port: metrics}]
      from:
        - podSelector: {{- include "gpupoold.podsOf" (list $ "operator") | nindent 12 }}
    {{- end }}
    - ports: [{protocol: TCP, port: http}]
      {{- with $policy.clients }}
      from:
        {{- if ($.Values.batch).enabled }}
        - podSelector: {{- include "gpupoold.podsOf" (list $ "batch") | nindent 12 }}
        {{- end }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- else if eq $component "batch" }}
    - ports: [{protocol: TCP, port: http}]
      from:
        - podSelector: {{- include "gpupoold.podsOf" (list $ "gateway") | nindent 12 }}
    {{- else if eq $component "hub" }}
    - ports: [{protocol: TCP, port: sync}]
      {{- with $policy.hubClients }}
      from:
        - podSelector: {{- include "gpupoold.podsOf" (list $ "operator") | nindent 12 }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- if eq $component "batch" }}
  egress:
    - ports: [{protocol: TCP, port: http}]
      to:
        - podSelector: {{- include "gpupoold.podsOf" (list $ "gateway") | nindent 12 }}
    {{- $named := list $chosen.extraEnv (($.Values.settings).gateway).oidc }}
    {{- with include "gpupoold.outside" (list $ "batch" $named) | fromYamlArray | concat $dns }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- else if ne $component "hub" }}
  egress:
    - ports: [{protocol: TCP, port: http}]
      to:
        - podSelector:
            matchLabels: {app.kubernetes.io/managed-by: gpupoold}
    {{- if and (eq $component "operator") $.Values.gateway.enabled }}
    - ports: [{protocol: TCP, port: metrics}]
      to:
        - podSelector: {{- include "gpupoold.podsOf" (list $ "gateway") | nindent 12 }}
    {{- end }}
    {{- if and (eq $component "operator") $.Values.hub.enabled }}
    - ports: [{protocol: TCP, port: sync}]
      to:
        - podSelector: {{- include "gpupoold.podsOf" (list $ "hub") | nindent 12 }}
    {{- end }}
    {{- if and (eq $component "gateway") ($.Values.batch).enabled }}
    - ports: [{protocol: TCP, port: http}]
      to:
        - podSelector: {{- include "gpupoold.podsOf" (list $ "batch") | nindent 12 }}
    {{- end }}
    {{- $named := list ($chosen.controlPlane).url $chosen.extraEnv (omit (get ($.Values.settings | default dict) $component | default dict) "corsOrigins" "teams") }}
    {{- with include "gpupoold.outside" (list $ $component $named) | fromYamlArray | concat $dns $apiServer }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{- if .Values.operator.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "gpupoold.metadata" (list $ "downloads") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/managed-by: gpupoold}
  policyTypes: [Egress]
  {{- $named := ((.Values.settings).operator).borrowers }}
  {{- with include "gpupoold.outside" (list $ "borrowers" $named) | fromYamlArray | concat $dns }}
  egress: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
