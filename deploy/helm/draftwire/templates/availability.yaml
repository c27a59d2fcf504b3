{{- if .Values.disruptionBudget.enabled }}
{{- range $role := include "draftwire.roles" . | splitList " " }}
{{- $scope := dict "root" $ "role" $role }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "draftwire.metadata" $scope | nindent 2 }}
spec:
  maxUnavailable: {{ $.Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "draftwire.selector" $scope | nindent 6 }}
{{- end }}
{{- end }}
{{- if .Values.autoscaling.enabled }}
{{- $scope := dict "root" . "role" (include "draftwire.back" .) }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "draftwire.metadata" $scope | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "draftwire.name" $scope }}}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: draftwire_requests_waiting}
        target: {type: AverageValue, averageValue: {{ quote .Values.autoscaling.waitingPerReplica }}}
  behavior:
    # An empty queue does not show how much room there is, and a replica takes minutes to return.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
