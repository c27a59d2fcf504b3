{{- range $role := include "draftwire.roles" . | splitList " " }}
{{- $scope := dict "root" $ "role" $role }}
{{- $own := eq $role "draft" | ternary $.Values.draft $.Values.verifier }}
{{- $gpus := eq $role "draft" | ternary (eq $.Values.draft.placement "gpu" | ternary 1 0) (int $.Values.verifier.gpus) }}
{{- $ready := eq $role "verifier" | ternary "draftwire.v1.VerifierService" "draftwire.v1.GenerationService" }}
{{- /* The preStop sleep, the grace period, and time to hand over and flush telemetry. */}}
{{- $stopSeconds := add 5 $.Values.gracePeriodSeconds 20 }}
{{- /* `helm upgrade --reuse-values` leaves out the values that an older chart lacked, so they have defaults here. */}}
{{- $gpuPod := gt $gpus 0 | ternary $.Values.gpuPods dict | default dict }}
{{- $resources := deepCopy $own.resources }}
{{- if gt $gpus 0 }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict ($.Values.gpuResource | default "amd.com/gpu") $gpus)) }}
{{- end }}
{{- if and $own.downloadSize (not $.Values.weights.existingClaim) }}
{{- $resources = merge $resources (dict "requests" (dict "ephemeral-storage" $own.downloadSize)) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "draftwire.metadata" $scope | nindent 2 }}
spec:
  {{- if or (eq $role "draft") (not $.Values.autoscaling.enabled) }}
  replicas: {{ $own.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $.Values.verifier.startupSeconds 600 }}
  strategy:
    rollingUpdate: {{ $own.rollingUpdate | default (dict "maxSurge" 1 "maxUnavailable" 0) | toJson }}
  selector:
    matchLabels:
      {{- include "draftwire.selector" $scope | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "draftwire.selector" $scope | nindent 8 }}
        {{- if $.Values.istio.enabled }}
        sidecar.istio.io/inject: "true"
        {{- end }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
        {{- if $.Values.istio.enabled }}
        # By default the sidecar drains for 5 s, and then cuts the streams that are finishing.
        proxy.istio.io/config: |
          terminationDrainDuration: {{ $stopSeconds }}s
          holdApplicationUntilProxyStarts: true
        {{- end }}
    spec:
      terminationGracePeriodSeconds: {{ $stopSeconds }}
      automountServiceAccountToken: false
      enableServiceLinks: false  # their variables could begin with DRAFTWIRE_
      {{- if $gpuPod.hostIPC }}
      hostIPC: true
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        {{- if gt $gpus 0 }}
        supplementalGroups: {{ toJson $.Values.gpuGroups }}
        {{- end }}
        seccompProfile: {type: {{ $gpuPod.seccompProfile | default "RuntimeDefault" }}}
      {{- with $.Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- with $own.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with $own.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "draftwire.selector" $scope | nindent 14 }}
      containers:
        - name: {{ $role }}
          image: "{{ $.Values.image.repository }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}-{{ gt $gpus 0 | ternary "rocm" "cpu" }}"
          args:
            {{- include "draftwire.args" $scope | nindent 12 }}
          env:
            - {name: HOME, value: /tmp}
            {{- if $.Values.weights.existingClaim }}
            - {name: HF_HUB_OFFLINE, value: "1"}
            {{- end }}
            {{- with $.Values.weights.tokenSecret }}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
            {{- end }}
            {{- range $name, $value := $.Values.env }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50050}
            - {name: metrics, containerPort: 9464}
            {{- if ne $role "verifier" }}
            - {name: http, containerPort: 8000}
            {{- end }}
            {{- if eq $role "pair" }}
            - {name: metrics-target, containerPort: 9465}
            {{- end }}
          startupProbe:
            # A draft service is not at fault while it waits for a verifier, so it need only be alive.
            grpc: {port: 50050, service: {{ eq $role "draft" | ternary "" $ready | quote }}}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: {{ div $.Values.verifier.startupSeconds 5 }}
          readinessProbe:
            grpc: {port: 50050, service: {{ $ready }}}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 50050}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop: {sleep: {seconds: 5}}  # callers learn of the stop before it begins
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /models, readOnly: {{ not (empty $.Values.weights.existingClaim) }}}
            - {name: switches, mountPath: /etc/draftwire/switches, readOnly: true}
            {{- range $name := list "tls" "auth" }}
            {{- if (index $.Values $name).existingSecret }}
            - {name: {{ $name }}, mountPath: /etc/draftwire/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ eq $role "draft" | ternary "256Mi" $.Values.verifier.shmSize }}}
        - name: models
          {{- with $.Values.weights.existingClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: switches
          configMap: {name: {{ $.Release.Name }}-switches}
        {{- range $name := list "tls" "auth" }}
        {{- with (index $.Values $name).existingSecret }}
        - name: {{ $name }}
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- end }}
{{- end }}
