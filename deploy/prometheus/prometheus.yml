global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: draftwire-draft
    dns_sd_configs: [{names: [draft], type: A, port: 9464}]
  - job_name: draftwire-verifier
    dns_sd_configs: [{names: [verifier], type: A, port: 9464}]
