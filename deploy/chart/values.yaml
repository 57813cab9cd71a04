global:
  # A mirror, such as registry.example.com/mirror, for gpupoold's image and the engines'.
  imageRegistry: ""
  imagePullSecrets: []  # for gpupoold's pods and for borrowers

image:
  # Build the Containerfile, push it where your nodes can pull, and name it here.
  repository: gpupoold
  tag: ""  # default: the chart's appVersion
  digest: ""  # wins over the tag
  pullPolicy: IfNotPresent
  pullSecrets: []  # names of Secrets, for gpupoold's own pods

# For borrowers and every component but the hub. Probes and calls to borrowers never use it.
proxy:
  httpProxy: ""
  httpsProxy: ""
  # Instead of those, for URLs with a password: a Secret with the key HTTPS_PROXY, and optionally
  # HTTP_PROXY.
  secret: ""
  noProxy: []  # or "a,b"; besides localhost, .svc, .cluster.local and the API server
# Every authority that they are to trust, in PEM. It replaces the images' own list.
caBundle:
  configMap: ""
  key: ca.crt

commonLabels: {}  # on every object of the chart

logLevel: info

crds:
  # As templates, so that an upgrade of the chart upgrades them. They outlive an uninstall.
  install: true
priorityClasses:
  install: true

# The settings of --config-dir, under the keys operator, gateway and hub.
settings: {}
# Names of your own ConfigMaps. Their *.yaml keys are applied after `settings`, alphabetically.
overlays: []

operator:
  enabled: true
  # Only log what would be lent, under a role that can write nothing.
  dryRun: false
  leaseDuration: 15s
  # With a URL, workloads come from that hub and not from InferenceWorkloads.
  controlPlane:
    url: ""
    clusterName: ""
    tokenSecret: ""  # a Secret with the key `token`
    caConfigMap: ""  # a ConfigMap with the key `ca.crt`, if the hub's authority is private
    allowModels: []  # globs, such as "Qwen/*"
    syncInterval: 30s
    disconnectTimeout: 10m
  replicas: 2  # one leads, and the others stand by with warm caches
  podDisruptionBudget: {enabled: true, maxUnavailable: 1}  # only with two or more replicas
  serviceAccount: {annotations: {}}
  # No CPU limit: throttling would delay a reclaim.
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  # Each component also takes: priorityClassName, nodeSelector, tolerations, affinity,
  # podLabels, podAnnotations, extraArgs, extraEnv, extraVolumes and extraVolumeMounts.

gateway:
  enabled: true
  # A Secret whose key `keys` has lines of KEY or NAME:KEY. Nobody gets in until it exists.
  keysSecret: gpupoold-gateway-keys
  allowAnonymous: false
  # A Valkey or Redis, through which the replicas share the limits of settings.gateway.teams.
  redis:
    url: ""  # such as redis://valkey:6379
    secret: ""  # instead, for a URL with a password: a Secret with the key `url`
    port: 6379  # of that Secret's URL, for networkPolicy.defaultDeny
  service: {type: ClusterIP, port: 80, annotations: {}}
  ingress:
    enabled: false
    className: ""
    hosts: []
    tlsSecret: ""  # a kubernetes.io/tls Secret for those hosts
    annotations: {}  # over those that set up ingress-nginx for streaming
  httpRoute:
    enabled: false
    parentRefs: []  # such as {name: public, namespace: gateways, sectionName: https}
    hostnames: []
    timeout: 0s  # for a whole reply. 0s is no limit, and "" leaves it to the Gateway
    annotations: {}
  # Keep it 15 s above settings.gateway.shutdownTimeout, which is 2m by default.
  terminationGracePeriodSeconds: 135
  replicas: 2
  podDisruptionBudget: {enabled: true, maxUnavailable: 1}  # only with two or more replicas
  serviceAccount: {annotations: {}}
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}

# OpenAI's Batch API, behind the gateway and with its keys, sign-on and teams.
batch:
  enabled: false
  persistence:
    size: 20Gi  # of the volume, even an existingClaim's. The service stores at most 90% of it
    storageClassName: ""  # default: the cluster's
    existingClaim: ""  # instead of the chart's own claim, which outlives an uninstall
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 512Mi}

hub:
  enabled: false
  # A Secret whose *.yaml keys are more overlays, for the hub alone: hub.clusters, with the tokens.
  clustersSecret: gpupoold-hub-clusters
  # A kubernetes.io/tls Secret. Leave it empty only behind an ingress that ends TLS.
  tlsSecret: gpupoold-hub-tls
  service: {type: ClusterIP, port: 443, annotations: {}}
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}

# Set the IDs to null where the platform assigns them, as OpenShift does.
podSecurityContext:
  runAsUser: 65532
  runAsGroup: 65532

# Engines ask for no key, so only the gateway, the operator and `scrapers` may reach borrowers.
networkPolicy:
  enabled: true
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}
  # For a namespace that denies by default: adds policies for all of gpupoold's other traffic.
  defaultDeny: false
  clients: []  # peers that may call the gateway, such as your ingress controller. Default: any
  hubClients: []  # and the hub
  # Lists of egress rules. Each one that you set replaces its default, which is any address on:
  #   dns: port 53
  #   apiServer: ports 443 and 6443
  #   operator, gateway, batch, borrowers: port 443, and the ports of the URLs in these values
  egress: {}

monitoring:
  # These two need the Prometheus Operator's CRDs. `labels` are what your Prometheus selects by.
  serviceMonitor: {enabled: false, interval: 15s, labels: {}}
  prometheusRule: {enabled: false, labels: {}}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
