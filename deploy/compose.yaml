# Both services behind Envoy, with traces, metrics and a dashboard:
#   docker compose -f deploy/compose.yaml up --build
name: draftwire

x-service: &service
  build: {context: .., dockerfile: deploy/cpu.Dockerfile}
  environment:
    HF_TOKEN:
    OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4317
  volumes: [models:/models]
  restart: unless-stopped
  stop_grace_period: 30s  # longer than --grace-period

services:
  verifier:
    <<: *service
    command:
      - verifier
      - --target-model=${TARGET_MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}
      - --listen=0.0.0.0:50052
      - --metrics-listen=0.0.0.0:9464
      - --behind-mesh

  draft:
    <<: *service
    command:
      - draft
      - --draft-model=${DRAFT_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --verifier-address=envoy:50052
      - --listen=0.0.0.0:50051
      - --http=0.0.0.0:8000
      - --metrics-listen=0.0.0.0:9464
      - --behind-mesh
    ports: ["127.0.0.1:8000:8000"]

  envoy:
    image: envoyproxy/envoy:v1.40.2
    volumes: [./envoy.yaml:/etc/envoy/envoy.yaml:ro]
    ports: ["127.0.0.1:50051:50051"]

  jaeger:
    image: jaegertracing/jaeger:2.10.0
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: [./prometheus:/etc/prometheus:ro]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/draftwire.json
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/draftwire.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/draftwire.yaml:ro
      - ./grafana/dashboard.json:/var/lib/grafana/dashboards/draftwire.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  models:
