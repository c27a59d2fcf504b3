apiVersion: 1
providers:
  - {name: draftwire, type: file, options: {path: /var/lib/grafana/dashboards}}
