{{- if .Values.networkPolicy.enabled }}
{{- range $role := include "draftwire.roles" . | splitList " " }}
{{- $scope := dict "root" $ "role" $role }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "draftwire.metadata" $scope | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "draftwire.selector" $scope | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 50051}, {port: 8000}]
      {{- if eq $role "verifier" }}
      from:
        - podSelector:
            matchLabels:
              {{- include "draftwire.selector" (dict "root" $ "role" "draft") | nindent 14 }}
      {{- else }}
      from: {{ toJson $.Values.networkPolicy.clients }}
      {{- end }}
    - ports: [{port: 9464}, {port: 9465}{{ if $.Values.istio.enabled }}, {port: 15020}{{ end }}]
      from: {{ toJson $.Values.networkPolicy.scrapers }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - ports: [{port: 4317}, {port: 4318}{{ if $.Values.istio.enabled }}, {port: 15012}{{ end }}]  # OTLP, and istiod
      to: [{namespaceSelector: {}}]
    {{- if eq $role "draft" }}
    - ports: [{port: 50051}]
      to:
        - podSelector:
            matchLabels:
              {{- include "draftwire.selector" (dict "root" $ "role" "verifier") | nindent 14 }}
    {{- end }}
    {{- if not $.Values.weights.existingClaim }}
    - ports: [{port: 443}]  # the model hub
    {{- end }}
    {{- range $.Values.networkPolicy.extraEgress }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
