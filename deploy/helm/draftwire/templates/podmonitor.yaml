{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "draftwire.metadata" (dict "root" . "role" "metrics") | nindent 2 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: draftwire
      app.kubernetes.io/instance: {{ .Release.Name }}
  podMetricsEndpoints: [{port: metrics}, {port: metrics-target}]
{{- end }}
