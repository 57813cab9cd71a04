{{/*
Helm turns 20260101 into a number, which it would print as 2.0260101e+07. These give back the text,
and refuse what has lost it: 1.10 arrives as 1.1, and `off` as false.
Each takes (list VALUE NAME), where NAME is for the error.
*/}}

{{- define "gpupoold.text" -}}
{{- $value := first . -}}
{{- if kindIs "string" $value -}}
{{ $value }}
{{- else if or (kindIs "int64" $value) (and (kindIs "float64" $value) (eq $value (floor $value)) (lt $value 1e15)) -}}
{{ int64 $value }}
{{- else -}}
{{- fail (printf "%s was read as %s, which may not be what you wrote: put it in quotes, or use --set-string" (last .) (toJson $value)) -}}
{{- end -}}
{{- end }}

{{/* A map of labels or annotations. */}}
{{- define "gpupoold.textMap" -}}
{{- $name := last . -}}
{{- $map := dict -}}
{{- range $key, $value := first . -}}
{{- $_ := set $map $key (include "gpupoold.text" (list $value (print $name "." $key))) -}}
{{- end -}}
{{ toYaml $map }}
{{- end }}

{{/* A list of variables or tolerations, each with a `value`. */}}
{{- define "gpupoold.textValues" -}}
{{- $name := last . -}}
{{- $items := first . | default list | deepCopy -}}
{{- range $index, $item := $items -}}
{{- if not (kindIs "invalid" $item.value) -}}
{{- $_ := set $item "value" (include "gpupoold.text" (list $item.value (printf "%s[%d].value" $name $index))) -}}
{{- end -}}
{{- end -}}
{{ toYaml $items }}
{{- end }}

{{/* The `annotations` of an object's metadata, or nothing. */}}
{{- define "gpupoold.annotations" -}}
{{- if first . -}}
annotations: {{- include "gpupoold.textMap" . | nindent 2 }}
{{- end -}}
{{- end }}
