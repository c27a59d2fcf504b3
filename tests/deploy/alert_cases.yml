rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - name: all is well
    interval: 1m
    input_series:
      - {series: 'draftwire_verifiers{state="up"}', values: 2x40}
      - {series: 'draftwire_verifiers{state="down"}', values: 0x40}
      - {series: 'gen_ai_server_request_duration_seconds_count', values: 0+100x40}
      - {series: 'gen_ai_server_request_duration_seconds_count{error_type="INVALID_ARGUMENT"}', values: 0+50x40}
      - {series: 'draftwire_rounds_total{mode="unaided"}', values: 0+100x40}
      - {series: 'draftwire_requests_running', values: 30x40}
      - {series: 'draftwire_failovers_total{cause="handed_over"}', values: 0+5x40}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}
  - name: nothing is
    interval: 1m
    input_series:
      - {series: 'draftwire_verifiers{state="up"}', values: 0x40}
      - {series: 'gen_ai_server_request_duration_seconds_count{error_type="UNAVAILABLE"}', values: 0+5x40}
      - {series: 'draftwire_fallbacks_total{reason="draft_error"}', values: 0+5x40}
      - {series: 'draftwire_rounds_total{mode="unaided"}', values: 0+100x40}
      - {series: 'draftwire_requests_running', values: 1x40}
      - {series: 'draftwire_fast_path{path="acceptance"}', values: 0x40}
      - {series: 'draftwire_requests_waiting', values: 3x40}
      - {series: 'draftwire_preemptions_total', values: 0+60x40}
      - {series: 'draftwire_failovers_total{cause="broken"}', values: 0+5x40}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 30m, exp_samples: [{labels: "{}", value: 8}]}
