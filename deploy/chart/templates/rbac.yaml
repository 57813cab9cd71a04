{{- if .Values.operator.enabled }}
{{- $operator := list $ "operator" }}
{{- $writes := not .Values.operator.dryRun }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpupoold.metadata" $operator | nindent 2 }}
  {{- include "gpupoold.annotations" (list (.Values.operator.serviceAccount).annotations "operator.serviceAccount.annotations") | nindent 2 }}
---
# Outside its namespace the operator can write nothing but the status of its own resources.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "gpupoold.clusterMetadata" $operator | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list, watch]}
  - {apiGroups: [gpu.getlilac.com], resources: [gpupools], verbs: [list, watch]}
  - {apiGroups: [gpupoold.dev], resources: [inferenceworkloads], verbs: [list, watch]}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [list, watch]}
  # Where a waiting tenant can run.
  - {apiGroups: [""], resources: [namespaces, persistentvolumeclaims, persistentvolumes], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
  # Devices that are handed out through DRA.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, devicetaintrules, resourceclaims, resourceclaimtemplates, resourceslices]
    verbs: [list, watch]
  # Tenants that wait in another scheduler's queue.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads, localqueues, clusterqueues, cohorts, resourceflavors, topologies]
    verbs: [list, watch]
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups, queues], verbs: [list, watch]}
  - {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [list, watch]}
  - {apiGroups: [scheduling.x-k8s.io], resources: [podgroups], verbs: [list, watch]}
  - {apiGroups: [scheduling.run.ai], resources: [podgroups, queues], verbs: [list, watch]}
  - {apiGroups: [kai.scheduler], resources: [topologies], verbs: [list, watch]}
  - {apiGroups: [scheduling.k8s.io], resources: [podgroups, workloads], verbs: [list, watch]}
  {{- if $writes }}
  - {apiGroups: [gpu.getlilac.com], resources: [gpupools/status], verbs: [patch]}
  - {apiGroups: [gpupoold.dev], resources: [inferenceworkloads/status], verbs: [patch]}
  {{- end }}
---
{{ include "gpupoold.binding" (append $operator "ClusterRole") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpupoold.metadata" $operator | nindent 2 }}
rules:
  - {apiGroups: [gpupoold.dev], resources: [inferenceprofiles], verbs: [list, watch]}
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [get]}
  {{- if $writes }}
  - {apiGroups: [gpu.getlilac.com], resources: [gpupools], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [get, create, delete]}
  # Each pod of a shared card is made an owner of its claim. Some clusters, such as OpenShift,
  # allow that only to whoever may delete the claim.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [create, patch, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # A create cannot be limited by name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpupoold], verbs: [get, update]}
  # The records of tenants' waits.
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpupoold-waits], verbs: [update]}
  {{- end }}
---
{{ include "gpupoold.binding" (append $operator "Role") }}
{{- end }}
{{- if .Values.gateway.enabled }}
{{- $gateway := list $ "gateway" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpupoold.metadata" $gateway | nindent 2 }}
  {{- include "gpupoold.annotations" (list (.Values.gateway.serviceAccount).annotations "gateway.serviceAccount.annotations") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpupoold.metadata" $gateway | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [gpupoold.dev], resources: [inferenceworkloads], verbs: [list, watch]}
  - {apiGroups: [gpu.getlilac.com], resources: [gpupools], verbs: [list, watch]}
---
{{ include "gpupoold.binding" (append $gateway "Role") }}
{{- end }}
