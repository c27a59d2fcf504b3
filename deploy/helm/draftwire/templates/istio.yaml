{{- if .Values.istio.enabled }}
{{- if .Values.tls.existingSecret }}
{{- fail "with istio.enabled the mesh does TLS, and must see the streams: unset tls.existingSecret" }}
{{- end }}
{{- range $service := eq .Values.draft.placement "shared" | ternary (list "generation") (list "generation" "verifier") }}
{{- $scope := dict "root" $ "role" $service }}
---
apiVersion: networking.istio.io/v1
kind: VirtualService
metadata:
  {{- include "draftwire.metadata" $scope | nindent 2 }}
spec:
  hosts: [{{ include "draftwire.name" $scope }}]
  http:
    {{- range $port := eq $service "verifier" | ternary (list 50051) (list 50051 8000) }}
    - match: [{port: {{ $port }}}]
      route: [{destination: {host: {{ include "draftwire.name" $scope }}, port: {number: {{ $port }}}}}]
      # Istio's default is no timeout, so a stream lasts as long as its reply. Callers set deadlines.
      retries: {attempts: 0}  # a stream cannot be replayed; callers resume it
    {{- end }}
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  {{- include "draftwire.metadata" $scope | nindent 2 }}
spec:
  host: {{ include "draftwire.name" $scope }}
  trafficPolicy:
    tls: {mode: ISTIO_MUTUAL}
    # The draft service has already chosen its verifier.
    loadBalancer: {simple: {{ eq $service "verifier" | ternary "PASSTHROUGH" "LEAST_REQUEST" }}}
    connectionPool:
      http: {idleTimeout: 3600s}
      # The sidecar answers its caller's pings itself, so it must be the one to notice a lost node.
      tcp: {tcpKeepalive: {time: 10s, interval: 5s, probes: 3}}
{{- end }}
{{- range $role := include "draftwire.roles" . | splitList " " }}
{{- $scope := dict "root" $ "role" $role }}
---
# The services trust the mesh with access, so it must refuse callers from outside it.
apiVersion: security.istio.io/v1
kind: PeerAuthentication
metadata:
  {{- include "draftwire.metadata" $scope | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "draftwire.selector" $scope | nindent 6 }}
  mtls: {mode: STRICT}
  portLevelMtls: {"9464": {mode: PERMISSIVE}, "9465": {mode: PERMISSIVE}}  # metrics
{{- end }}
{{- end }}
