image:
  # Build and push deploy/cpu.Dockerfile as REPOSITORY:TAG-cpu, and deploy/rocm.Dockerfile as REPOSITORY:TAG-rocm.
  repository: draftwire
  tag: ""  # the chart's appVersion
  pullSecrets: []

verifier:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  # A commit, so that replicas which start later have the same weights. Empty for a folder.
  revision: 31b70e2e869a7173562077fd711b654946d38674
  gpus: 1  # of gpuResource for each replica, and so its tensor-parallel ranks; 0 runs on CPUs
  memoryFraction: 0.9  # of each GPU. With the shared placement, the draft has the rest.
  replicas: 2
  shmSize: 8Gi
  startupSeconds: 1800  # for download, load and warm-up
  # The node's disk that a pod requests for its models, unless weights.existingClaim has them.
  # A 70B model in 16 bits needs 150Gi.
  downloadSize: 8Gi
  # With no GPUs to spare for a new pod, use {maxSurge: 0, maxUnavailable: 1}.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  resources:
    requests: {cpu: "4", memory: 16Gi}
  extraArgs: []
  nodeSelector: {}
  tolerations: []

draft:
  # cpu: its own pods, on CPUs. gpu: its own pods, each with a GPU.
  # shared: in each verifier's pod, on the same GPU. lookup: its own pods, with no model.
  placement: cpu
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  replicas: 2
  downloadSize: 1Gi
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  resources:
    requests: {cpu: "4", memory: 4Gi}
  extraArgs: []
  nodeSelector: {}
  tolerations: []

# The device plugin's name for a GPU. With its mixed naming, a partition is such as amd.com/cpx_nps4.
gpuResource: amd.com/gpu

# For the pods that have a GPU. The device plugin's own recipe uses Unconfined, with which ROCm can
# place memory on the GPU's NUMA node, and hostIPC. The baseline Pod Security Standard allows neither.
gpuPods:
  seccompProfile: RuntimeDefault
  hostIPC: false

# The ids of the nodes' groups that own /dev/kfd and /dev/dri/renderD*. The pods are not root, and
# cannot open a GPU without them. Read yours with `stat -c %g /dev/kfd`; these are common ones.
gpuGroups: [44, 109, 110, 992, 993]

# Changing this restarts nothing. It arrives when the kubelet next syncs the ConfigMap.
speculation: true

# How long streams may run on in a pod that is stopping, before they are handed over.
gracePeriodSeconds: 60

weights:
  # A claim that holds a Hugging Face cache, or model folders. It is mounted read-only at /models,
  # and nothing is downloaded. Without one, each pod downloads into an emptyDir.
  existingClaim: ""
  # A Secret with a Hugging Face token under the key "token".
  tokenSecret: ""

tls:
  # A Secret with tls.crt, tls.key and ca.crt, for server and client use, that names both Services.
  # It gives TLS to clients, and mutual TLS between the services.
  existingSecret: ""
  requireClientCertificates: false

auth:
  # A Secret with the keys "clients" and "verifier", each holding bearer tokens, one to a line.
  existingSecret: ""

# Added to every container, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}

# For the Prometheus Operator. The pods' annotations can name one port, so the shared placement needs this.
podMonitor:
  enabled: false

autoscaling:
  # Of verifiers. It needs an adapter that serves draftwire_requests_waiting as a pod metric.
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  waitingPerReplica: 2

disruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may generate, and that may scrape metrics.
  clients: [{podSelector: {}}]
  scrapers: [{namespaceSelector: {}}]
  # Further egress rules, as for a collector in another cluster or on other ports than 4317 and 4318.
  extraEgress: []

istio:
  enabled: false
