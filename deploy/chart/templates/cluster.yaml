{{- /* What `gpupoold manifests` prints. files/crds is a link to the generated files. */}}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- range $.Files.Get $path | splitList "\n---\n" }}
{{- $object := fromYaml . }}
{{- with include "gpupoold.commonLabels" (list $) | fromYaml }}
{{- $object = merge $object (dict "metadata" (dict "labels" .)) }}
{{- end }}
{{- if and (eq $object.kind "CustomResourceDefinition") $.Values.crds.install }}
{{- /* Deleting a CRD would delete every pool or workload with it. */}}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false" }}
---
{{ merge $object (dict "metadata" (dict "annotations" $keep)) | toYaml }}
{{- else if and (eq $object.kind "PriorityClass") $.Values.priorityClasses.install }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- end }}
