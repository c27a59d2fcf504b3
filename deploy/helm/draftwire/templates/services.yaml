{{- $protocol := empty .Values.tls.existingSecret | ternary "grpc" "tls" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "draftwire.metadata" (dict "root" . "role" "generation") | nindent 2 }}
spec:
  selector:
    {{- include "draftwire.selector" (dict "root" . "role" (include "draftwire.front" .)) | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: {{ $protocol }}}
    - {name: http, port: 8000, targetPort: http, appProtocol: {{ empty .Values.tls.existingSecret | ternary "http" "https" }}}
{{- if ne .Values.draft.placement "shared" }}
---
# Headless, so that the draft services see each verifier and can choose the one that has a prefix.
apiVersion: v1
kind: Service
metadata:
  {{- include "draftwire.metadata" (dict "root" . "role" "verifier") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "draftwire.selector" (dict "root" . "role" "verifier") | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: {{ $protocol }}}
{{- end }}
