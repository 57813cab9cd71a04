# Sets the released chart's values. A string that is free to choose has "given" in it and a number
# is 777, so that the test can find where each one lands.
image: {repository: given-image, tag: given-tag, pullPolicy: Always, pullSecrets: [given-pull]}
logLevel: debug
settings: {operator: {given: 1}, gateway: {given: 2}, hub: {given: 3}}
overlays: [given-overlay]
podSecurityContext: {runAsUser: 777}
operator:
  <<: &component
    enabled: true
    resources: {requests: {cpu: 777}, limits: {cpu: 777}}
    priorityClassName: given-class
    nodeSelector: {node: given}
    tolerations: [{key: given}]
    affinity: {nodeAffinity: given}
    terminationGracePeriodSeconds: 777
    podLabels: {label: given}
    podAnnotations: {annotation: given}
    extraArgs: [--given]
    extraEnv: [{name: given}]
    extraVolumes: [{name: given}]
    extraVolumeMounts: [{name: given}]
  replicas: 777
  leaseDuration: 777s
  controlPlane:
    url: https://given.invalid
    clusterName: given-cluster
    tokenSecret: given-token
    caConfigMap: given-ca
    allowModels: [given-model]
    syncInterval: 777s
    disconnectTimeout: 777m
gateway:
  <<: *component
  replicas: 777
  keysSecret: given-keys
  service: &service {type: NodePort, port: 777, annotations: {annotation: given}}
hub:
  <<: *component
  clustersSecret: given-clusters
  tlsSecret: given-tls
  service: *service
networkPolicy:
  scrapers:
    - {namespaceSelector: {matchLabels: {name: given}}, podSelector: {matchLabels: {name: given}}}
    - {ipBlock: {cidr: given}}
monitoring:
  serviceMonitor: {enabled: true, interval: 777s, labels: {label: given}}
  prometheusRule: {enabled: true, labels: {label: given}}
  dashboard: {enabled: true, labels: {label: given}}
