# docs/runbook.md has a section for each alert.
groups:
  - name: draftwire
    rules:
      - alert: DraftwireNoVerifier
        expr: draftwire_verifiers{state="up"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} reaches no verifier"}

      - alert: DraftwireErrors
        expr: >-
          sum(rate(gen_ai_server_request_duration_seconds_count{error_type=~"ABORTED|INTERNAL|RESOURCE_EXHAUSTED|UNAVAILABLE"}[5m]))
          / sum(rate(gen_ai_server_request_duration_seconds_count[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of generations fail or are refused"}

      - alert: DraftwireFallback
        expr: sum by (reason) (rate(draftwire_fallbacks_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Requests lose speculation: {{ $labels.reason }}"}

      - alert: DraftwireNotSpeculating
        expr: >-
          sum(rate(draftwire_rounds_total{mode="unaided"}[10m]))
          / sum(rate(draftwire_rounds_total{mode!="plain"}[10m])) > 0.8
          and on () avg(avg_over_time(draftwire_requests_running[10m])) < 4
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Under light load, {{ $value | humanizePercentage }} of rounds have no guesses"}

      - alert: DraftwireSlowPath
        expr: draftwire_fast_path == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} runs without its fast {{ $labels.path }}"}

      - alert: DraftwireQueueing
        expr: sum(draftwire_requests_waiting) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Requests have been queueing for ten minutes"}

      - alert: DraftwirePreempting
        expr: sum(rate(draftwire_preemptions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The KV cache is too small for the load"}

      - alert: DraftwireFailovers
        expr: sum(rate(draftwire_failovers_total{cause!="handed_over"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Streams keep losing their verifiers"}
