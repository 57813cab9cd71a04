{{- $gateway := .Values.gateway }}
{{- $this := list $ "gateway" }}
{{- if and $gateway.enabled ($gateway.ingress).enabled }}
{{- with $gateway.ingress }}
{{- /* An unstreamed reply is silent until it is complete. The gateway itself limits a body's size. */}}
{{- $streaming := dict
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-request-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" "3600"
  "nginx.ingress.kubernetes.io/proxy-send-timeout" "3600"
  "nginx.ingress.kubernetes.io/proxy-body-size" "0"
}}
{{- $given := include "gpupoold.textMap" (list .annotations "gateway.ingress.annotations") | fromYaml }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "gpupoold.metadata" $this | nindent 2 }}
  annotations: {{- merge $given $streaming | toYaml | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {secretName: {{ quote .tlsSecret }}, hosts: {{ toJson .hosts }}}
  {{- end }}
  rules:
    {{- range required "gateway.ingress.hosts must name a host" (.hosts | default nil) }}
    - host: {{ quote . }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: {service: {name: gpupoold-gateway, port: {name: http}}}
    {{- end }}
{{- end }}
{{- end }}

{{- if and $gateway.enabled ($gateway.httpRoute).enabled }}
{{- with $gateway.httpRoute }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "gpupoold.metadata" $this | nindent 2 }}
  {{- include "gpupoold.annotations" (list .annotations "gateway.httpRoute.annotations") | nindent 2 }}
spec:
  parentRefs: {{- required "gateway.httpRoute.parentRefs must name a Gateway" (.parentRefs | default nil) | toYaml | nindent 4 }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    {{- /* With the API's defaults spelt out, or Argo CD would see them as drift. */}}
    - matches: [{path: {type: PathPrefix, value: /}}]
      backendRefs:
        - {group: "", kind: Service, name: gpupoold-gateway, port: {{ $gateway.service.port }}, weight: 1}
      {{- with dig "timeout" "0s" . }}
      timeouts: {request: {{ . }}}
      {{- end }}
{{- end }}
{{- end }}
