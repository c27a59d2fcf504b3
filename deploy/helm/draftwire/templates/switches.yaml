apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "draftwire.metadata" (dict "root" . "role" "switches") | nindent 2 }}
data:
  speculation: {{ .Values.speculation | ternary "on" "off" | quote }}
