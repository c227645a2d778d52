# Prometheus rules. The first four also work on the file of `sync --metrics-file`.
groups:
  - name: service-exporter
    rules:
      - alert: ServiceExporterStale
        expr: time() - max by (stack) (service_exporter_last_success_timestamp_seconds) > 900
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.stack }} has not had a successful run for 15 minutes, so Consul may be out of date."
      - alert: ServiceExporterAbsent
        expr: absent(service_exporter_last_run_timestamp_seconds)
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: No stack reports metrics. With several stacks, copy this rule for each, with its stack label.
      - alert: ServiceExporterGuard
        expr: max by (stack) (service_exporter_blocking_guards) > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "A guard stops or holds {{ $labels.stack }}. The log has the keys and the command that approves it."
      - alert: ServiceExporterBrokenObjects
        expr: max by (stack) (service_exporter_findings{severity="error"}) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.stack }} has {{ $value }} error findings, which `service-exporter plan` lists."
      - alert: ServiceExporterNoLeader
        expr: max by (stack) (service_exporter_leader) == 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "No replica leads {{ $labels.stack }}. /healthz says why."
      - alert: ServiceExporterFailing
        expr: sum by (stack) (increase(service_exporter_failures_total[10m])) > 5
        labels:
          severity: warning
        annotations:
          summary: "Passes of {{ $labels.stack }} keep failing. The leader's /healthz says why."
      - alert: ServiceExporterDisconnected
        expr: service_exporter_consul_up == 0 or service_exporter_cluster_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot reach Consul or the API server of {{ $labels.stack }}."
