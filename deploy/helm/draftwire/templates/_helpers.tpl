{{/* Most helpers take (dict "root" $ "role" ROLE). The roles are verifier, draft, and pair, which is both in one pod. */}}

{{- define "draftwire.roles" -}}
{{ eq .Values.draft.placement "shared" | ternary "pair" "verifier draft" }}
{{- end }}

{{/* The role that clients call, and the role that hosts the target. */}}
{{- define "draftwire.front" -}}
{{ eq .Values.draft.placement "shared" | ternary "pair" "draft" }}
{{- end }}
{{- define "draftwire.back" -}}
{{ eq .Values.draft.placement "shared" | ternary "pair" "verifier" }}
{{- end }}

{{- define "draftwire.name" -}}
{{ .root.Release.Name }}-{{ .role }}
{{- end }}

{{- define "draftwire.selector" -}}
app.kubernetes.io/name: draftwire
app.kubernetes.io/instance: {{ .root.Release.Name }}
app.kubernetes.io/component: {{ .role }}
{{- end }}

{{- define "draftwire.metadata" -}}
name: {{ include "draftwire.name" . }}
labels:
  {{- include "draftwire.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{/* Takes (dict "flag" target|draft "values" VALUES). */}}
{{- define "draftwire.model" -}}
- {{ printf "--%s-model=%s" .flag .values.model | quote }}
{{- if not (hasPrefix "/" .values.model) }}
- {{ printf "--%s-revision=%s" .flag (required (printf "pin the revision of %s" .values.model) .values.revision) | quote }}
{{- end }}
{{- end }}

{{/* [::] accepts both IPv4 and IPv6. */}}
{{- define "draftwire.args" -}}
{{- $values := .root.Values -}}
{{- $role := .role -}}
- {{ eq $role "pair" | ternary "serve" $role }}
- --listen=[::]:50051
- --health-listen=[::]:50050
- --metrics-listen=[::]:9464
- --grace-period={{ $values.gracePeriodSeconds }}
{{- if ne $role "draft" }}
{{ include "draftwire.model" (dict "flag" "target" "values" $values.verifier) }}
- --device={{ gt (int $values.verifier.gpus) 0 | ternary "cuda" "cpu" }}
{{- if gt (int $values.verifier.gpus) 0 }}
- --tensor-parallel={{ $values.verifier.gpus }}
- --memory-fraction={{ $values.verifier.memoryFraction }}
{{- end }}
{{- range $values.verifier.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}
{{- if ne $role "verifier" }}
- --http=[::]:8000
- --speculation-file=/etc/draftwire/switches/speculation
{{- if ne $values.draft.placement "lookup" }}
{{ include "draftwire.model" (dict "flag" "draft" "values" $values.draft) }}
{{- $onGpu := or (eq $values.draft.placement "gpu") (and (eq $role "pair") (gt (int $values.verifier.gpus) 0)) }}
- --draft-device={{ $onGpu | ternary "cuda" "cpu" }}
{{- end }}
{{- range $values.draft.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}
{{- if eq $role "pair" }}
- --verifier-metrics-listen=[::]:9465
{{- end }}
{{- if eq $role "draft" }}
- --verifier-address={{ .root.Release.Name }}-verifier.{{ .root.Release.Namespace }}.svc:50051
{{- end }}
{{- if $values.tls.existingSecret }}
- --tls-cert=/etc/draftwire/tls/tls.crt
- --tls-key=/etc/draftwire/tls/tls.key
{{- if or (eq $role "verifier") $values.tls.requireClientCertificates }}
- --tls-client-ca=/etc/draftwire/tls/ca.crt
{{- end }}
{{- if eq $role "draft" }}
- --verifier-tls-ca=/etc/draftwire/tls/ca.crt
- --verifier-client-cert=/etc/draftwire/tls/tls.crt
- --verifier-client-key=/etc/draftwire/tls/tls.key
{{- end }}
{{- else if $values.tls.requireClientCertificates }}
{{- fail "tls.requireClientCertificates needs tls.existingSecret" }}
{{- end }}
{{- if $values.auth.existingSecret }}
- --token-file=/etc/draftwire/auth/{{ eq $role "verifier" | ternary "verifier" "clients" }}
{{- if eq $role "draft" }}
- --verifier-token-file=/etc/draftwire/auth/verifier
{{- end }}
{{- end }}
{{- if $values.istio.enabled }}
- --behind-mesh
{{- end }}
{{- end }}
