{{/*
One component's Deployment. Takes a dict of root, component and `own`, which is YAML with what
only that component has: args, and optionally port, service, env, lifecycle, securityContext,
volumes, volumeMounts, secretSettings, default resources, and keys if it takes the gateway's.
*/}}
{{- define "gpupoold.deployment" -}}
{{- $values := .root.Values -}}
{{- $this := list .root .component -}}
{{- $chosen := get $values .component -}}
{{- $own := fromYaml .own -}}
{{- with $own.Error }}{{ fail . }}{{ end -}}
{{- $image := $values.image -}}
{{- $podLabels := include "gpupoold.textMap" (list $chosen.podLabels (print .component ".podLabels")) -}}
{{- $env := include "gpupoold.textValues" (list $chosen.extraEnv (print .component ".extraEnv")) | fromYamlArray -}}
{{- $env = concat ($own.env | default list) $env -}}
{{- $hasKeys := and $own.keys (not $values.gateway.allowAnonymous) -}}
{{- $settings := include "gpupoold.settings" .root | fromYaml -}}
{{- $restartsOn := eq .component "batch" | ternary ($settings.gateway).oidc (get $settings .component) -}}
{{- $hubOrBatch := has .component (list "hub" "batch") -}}
{{- /* The gateway follows its teams as it runs. */ -}}
{{- if and $restartsOn (eq .component "gateway") }}{{ $restartsOn = omit $restartsOn "teams" }}{{ end -}}
{{- /* The hub calls nobody. */ -}}
{{- $calls := ne .component "hub" -}}
{{- $caBundle := and $calls ($values.caBundle).configMap -}}
{{- if $calls -}}
{{- $variables := include "gpupoold.networkVariables" .root | fromYaml -}}
{{- range $env }}{{ $_ := unset $variables (toString .name | upper) }}{{ end -}}
{{- range $name, $source := $variables -}}
{{- range hasSuffix "_PROXY" $name | ternary (list $name (lower $name)) (list $name) -}}
{{- $env = append $env (merge (dict "name" .) $source) -}}
{{- end -}}
{{- end -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpupoold.metadata" $this | nindent 2 }}
spec:
  {{- if $hubOrBatch }}
  # Two hubs would each share out the whole fleet's replicas, and batches' files take one process.
  replicas: 1
  strategy: {type: Recreate}
  {{- else }}
  {{- /* Dry runs elect no leader, so two would each count the same GPUs. */}}
  replicas: {{ if $chosen.dryRun }}1{{ else }}{{ $chosen.replicas }}{{ end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- end }}
  selector:
    matchLabels: {{- include "gpupoold.selector" $this | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpupoold.labels" (append $this $podLabels) | nindent 8 }}
      annotations:
        checksum/settings: {{ $restartsOn | default "" | toJson | sha256sum }}
        {{- if $chosen.podAnnotations }}
        {{- include "gpupoold.textMap" (list $chosen.podAnnotations (print .component ".podAnnotations")) | nindent 8 }}
        {{- end }}
    spec:
      {{- if $hubOrBatch }}
      automountServiceAccountToken: false
      {{- else }}
      serviceAccountName: gpupoold-{{ .component }}
      {{- end }}
      # A Service's variables, such as GPUPOOLD_GATEWAY_PORT, share their prefix with our flags'.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        {{- $security := $own.securityContext | default dict }}
        {{- range $key, $value := $values.podSecurityContext }}{{ $_ := set $security $key $value }}{{ end }}
        {{- with $security }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with concat (include "gpupoold.globalPullSecrets" .root | fromYamlArray) ($image.pullSecrets | default list) | uniq }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- if $chosen.nodeSelector }}
      nodeSelector: {{- include "gpupoold.textMap" (list $chosen.nodeSelector (print .component ".nodeSelector")) | nindent 8 }}
      {{- end }}
      {{- if $chosen.tolerations }}
      tolerations: {{- include "gpupoold.textValues" (list $chosen.tolerations (print .component ".tolerations")) | nindent 8 }}
      {{- end }}
      {{- with pick $chosen "priorityClassName" "affinity" "terminationGracePeriodSeconds" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "gpupoold.selector" $this | nindent 14 }}
      containers:
        - name: {{ .component }}
          image: {{ include "gpupoold.image" .root | quote }}
          imagePullPolicy: {{ $image.pullPolicy }}
          args:
            {{- toYaml $own.args | nindent 12 }}
            {{- if $own.keys }}
            - {{ if $hasKeys }}--api-keys-file=/etc/gpupoold/keys/keys{{ else }}--allow-anonymous{{ end }}
            {{- end }}
            - --http-address=:8080
            - --config-dir=/etc/gpupoold/settings
            - --log-level={{ $values.logLevel }}
            {{- with $chosen.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- with $env }}
          env: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
            {{- with $own.port }}{{ list . | toYaml | nindent 12 }}{{ end }}
          {{- with $own.lifecycle }}
          lifecycle: {{- toYaml . | nindent 12 }}
          {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- dig "resources" $own.resources $chosen | toYaml | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: settings, mountPath: /etc/gpupoold/settings, readOnly: true}
            {{- if $caBundle }}
            - {name: gpupoold-ca, mountPath: /etc/gpupoold/ca, readOnly: true}
            {{- end }}
            {{- if $hasKeys }}
            - {name: keys, mountPath: /etc/gpupoold/keys, readOnly: true}
            {{- end }}
            {{- with $own.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
            {{- with $chosen.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        # No overlay is optional: starting without one could switch off a limit or a sign-on.
        - name: settings
          projected:
            sources:
              {{- range prepend $values.overlays "gpupoold-settings" }}
              - configMap: {name: {{ quote . }}}
              {{- end }}
              {{- with $own.secretSettings }}
              - secret: {name: {{ quote . }}}
              {{- end }}
        {{- with $caBundle }}
        - name: gpupoold-ca
          configMap:
            name: {{ quote . }}
            items: [{key: {{ $values.caBundle.key | default "ca.crt" | quote }}, path: ca.crt}]
        {{- end }}
        {{- if $hasKeys }}
        # The chart makes up no key, since Argo CD would make up another at each sync.
        - {name: keys, secret: {secretName: {{ quote $values.gateway.keysSecret }}, optional: true}}
        {{- end }}
        {{- with $own.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
        {{- with $chosen.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
# Apart from the component's own Service, which may be public. Unready pods are scraped too.
apiVersion: v1
kind: Service
metadata:
  name: gpupoold-{{ .component }}-metrics
  namespace: {{ .root.Release.Namespace | quote }}
  labels: {{- include "gpupoold.labels" $this | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "gpupoold.selector" $this | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
{{- with $own.service | default $chosen.service }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gpupoold.metadata" $this | nindent 2 }}
  {{- include "gpupoold.annotations" (list .annotations (print $.component ".service.annotations")) | nindent 2 }}
spec:
  type: {{ .type }}
  selector: {{- include "gpupoold.selector" $this | nindent 4 }}
  ports:
    - {name: {{ $own.port.name }}, port: {{ .port }}, targetPort: {{ $own.port.name }}}
{{- end }}
{{- end }}
