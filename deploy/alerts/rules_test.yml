rule_files: [rules.yml]

tests:
  # A long backlog that shrinks is a batch being worked off.
  - interval: 1m
    input_series:
      - {series: 'sandpit_queue_backlog{queue="up"}', values: 0+100x40}
      - {series: 'sandpit_queue_backlog_age_seconds{queue="up"}', values: 0+30x40}
      - {series: 'sandpit_queue_backlog{queue="down"}', values: 9000-100x40}
      - {series: 'sandpit_queue_backlog_age_seconds{queue="down"}', values: 0+30x40}
    promql_expr_test:
      - expr: ALERTS{alertname="SandpitBacklogGrowing", alertstate="firing"} + 0
        eval_time: 5m
        exp_samples: []
      - expr: ALERTS{alertname="SandpitBacklogGrowing", alertstate="firing"} + 0
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="SandpitBacklogGrowing", alertstate="firing", queue="up", severity="warning"}', value: 1}

  # A restart is short. With every process gone, the series goes too.
  - interval: 1m
    input_series:
      - {series: 'sandpit_queue_workers{queue="gone"}', values: 1 0x20}
      - {series: 'sandpit_queue_workers{queue="restarted"}', values: 1 0 0 1x18}
    promql_expr_test:
      - expr: ALERTS{alertname="SandpitNoWorkers", alertstate="firing"} + 0
        eval_time: 4m
        exp_samples: []
      - expr: ALERTS{alertname="SandpitNoWorkers", alertstate="firing"} + 0
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="SandpitNoWorkers", alertstate="firing", queue="gone", severity="critical"}', value: 1}
      - expr: ALERTS{alertname="SandpitNoWorkers", alertstate="firing"} + 0
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="SandpitNoWorkers", alertstate="firing", severity="critical"}', value: 1}

  # Programs that fail are not errors of ours.
  - interval: 1m
    input_series:
      - {series: 'sandpit_jobs_total{queue="a", status="error"}', values: 0x9 1x30}
      - {series: 'sandpit_jobs_total{queue="b", status="failed"}', values: 0+50x40}
    promql_expr_test:
      - expr: ALERTS{alertname="SandpitErrors", alertstate="firing"} + 0
        eval_time: 8m
        exp_samples: []
      - expr: ALERTS{alertname="SandpitErrors", alertstate="firing"} + 0
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="SandpitErrors", alertstate="firing", queue="a", severity="critical"}', value: 1}
      - expr: ALERTS{alertname="SandpitErrors", alertstate="firing"} + 0
        eval_time: 35m
        exp_samples: []

  # It goes by the share of steps, not their number.
  - interval: 1m
    input_series:
      - {series: 'sandpit_limit_hits_total{queue="q", language="go", kind="build", limit="memory_mb"}', values: 0+5x60}
      - {series: 'sandpit_steps_total{queue="q", language="go", kind="build"}', values: 0+10x60}
      - {series: 'sandpit_limit_hits_total{queue="q", language="python", kind="run", limit="timeout_s"}', values: 0+50x60}
      - {series: 'sandpit_steps_total{queue="q", language="python", kind="run"}', values: 0+1000x60}
    promql_expr_test:
      - expr: ALERTS{alertname="SandpitLimitsTooLow", alertstate="firing"} + 0
        eval_time: 10m
        exp_samples: []
      - expr: ALERTS{alertname="SandpitLimitsTooLow", alertstate="firing"} + 0
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="SandpitLimitsTooLow", alertstate="firing", queue="q", language="go", kind="build", limit="memory_mb", severity="warning"}', value: 1}

  # Busy is fine; having nothing to spare is not.
  - interval: 1m
    input_series:
      - {series: 'sandpit_host_cpu_seconds_total{instance="full", mode="busy"}', values: 0+119x40}
      - {series: 'sandpit_host_cpu_seconds_total{instance="full", mode="idle"}', values: 0+1x40}
      - {series: 'sandpit_host_cpu_seconds_total{instance="busy", mode="busy"}', values: 0+100x40}
      - {series: 'sandpit_host_cpu_seconds_total{instance="busy", mode="idle"}', values: 0+20x40}
    promql_expr_test:
      - expr: ALERTS{alertname="SandpitHostCPUSaturated", alertstate="firing"} + 0
        eval_time: 10m
        exp_samples: []
      - expr: ALERTS{alertname="SandpitHostCPUSaturated", alertstate="firing"} + 0
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="SandpitHostCPUSaturated", alertstate="firing", instance="full", severity="warning"}', value: 1}

  # Memory runs low after ten minutes.
  - interval: 1m
    input_series:
      - {series: 'sandpit_host_memory_bytes{instance="a"}', values: 100x30}
      - {series: 'sandpit_host_memory_available_bytes{instance="a"}', values: 50x9 5x20}
    promql_expr_test:
      - expr: ALERTS{alertname="SandpitHostMemoryLow", alertstate="firing"} + 0
        eval_time: 12m
        exp_samples: []
      - expr: ALERTS{alertname="SandpitHostMemoryLow", alertstate="firing"} + 0
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="SandpitHostMemoryLow", alertstate="firing", instance="a", severity="warning"}', value: 1}

  # One disk of two is enough.
  - interval: 1m
    input_series:
      - {series: 'sandpit_host_disk_bytes{instance="a", disk="root"}', values: 100x30}
      - {series: 'sandpit_host_disk_available_bytes{instance="a", disk="root"}', values: 90x30}
      - {series: 'sandpit_host_disk_bytes{instance="a", disk="docker"}', values: 100x30}
      - {series: 'sandpit_host_disk_available_bytes{instance="a", disk="docker"}', values: 50x9 5x20}
    promql_expr_test:
      - expr: ALERTS{alertname="SandpitHostDiskLow", alertstate="firing"} + 0
        eval_time: 12m
        exp_samples: []
      - expr: ALERTS{alertname="SandpitHostDiskLow", alertstate="firing"} + 0
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="SandpitHostDiskLow", alertstate="firing", instance="a", severity="warning"}', value: 1}

  # Neither a peak nor another program counts.
  - interval: 1m
    input_series:
      - {series: 'process_resident_memory_bytes{instance="leaky"}', values: 50000000+3000000x300}
      - {series: 'sandpit_worker_slots{instance="leaky"}', values: 4x300}
      - {series: 'process_resident_memory_bytes{instance="peaky"}', values: 50000000x240 900000000x45}
      - {series: 'sandpit_worker_slots{instance="peaky"}', values: 4x300}
      - {series: 'process_resident_memory_bytes{instance="other"}', values: 50000000+3000000x300}
    promql_expr_test:
      - expr: ALERTS{alertname="SandpitWorkerMemoryGrowing", alertstate="firing"} + 0
        eval_time: 2h
        exp_samples: []
      - expr: ALERTS{alertname="SandpitWorkerMemoryGrowing", alertstate="firing"} + 0
        eval_time: 280m
        exp_samples:
          - {labels: '{alertname="SandpitWorkerMemoryGrowing", alertstate="firing", instance="leaky", severity="warning"}', value: 1}

  # Retention is the janitor's ordinary work.
  - interval: 1m
    input_series:
      - {series: 'sandpit_janitor_actions_total{kind="sandbox", reason="orphaned"}', values: 0x9 2x90}
      - {series: 'sandpit_janitor_actions_total{kind="history", reason="retention"}', values: 0+500x100}
    promql_expr_test:
      - expr: ALERTS{alertname="SandpitOrphans", alertstate="firing"} + 0
        eval_time: 8m
        exp_samples: []
      - expr: ALERTS{alertname="SandpitOrphans", alertstate="firing"} + 0
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="SandpitOrphans", alertstate="firing", severity="warning"}', value: 1}
      - expr: ALERTS{alertname="SandpitOrphans", alertstate="firing"} + 0
        eval_time: 90m
        exp_samples: []

  # One part stops being swept.
  - interval: 1m
    input_series:
      - {series: 'sandpit_janitor_last_sweep_timestamp_seconds{part="sandboxes"}', values: 0+60x40}
      - {series: 'sandpit_janitor_last_sweep_timestamp_seconds{part="retention"}', values: 0x40}
    promql_expr_test:
      - expr: ALERTS{alertname="SandpitJanitorSilent", alertstate="firing"} + 0
        eval_time: 20m
        exp_samples: []
      - expr: ALERTS{alertname="SandpitJanitorSilent", alertstate="firing"} + 0
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="SandpitJanitorSilent", alertstate="firing", part="retention", severity="warning"}', value: 1}

  # Two processes report the same loss.
  - interval: 1m
    input_series:
      - {series: 'sandpit_queue_sandboxes_lost{queue="a", instance="one"}', values: 0x9 2x14 0x15}
      - {series: 'sandpit_queue_sandboxes_lost{queue="a", instance="two"}', values: 0x9 2x14 0x15}
      - {series: 'sandpit_queue_sandboxes_lost{queue="b", instance="one"}', values: 0x40}
    promql_expr_test:
      - expr: ALERTS{alertname="SandpitSandboxesLost", alertstate="firing"} + 0
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="SandpitSandboxesLost", alertstate="firing", queue="a", severity="critical"}', value: 1}
      - expr: ALERTS{alertname="SandpitSandboxesLost", alertstate="firing"} + 0
        eval_time: 30m
        exp_samples: []

  # A burst that finds room within minutes is no fault.
  - interval: 1m
    input_series:
      - {series: 'sandpit_queue_sandbox_wait_seconds{queue="full"}', values: 0+60x20}
      - {series: 'sandpit_queue_sandbox_wait_seconds{queue="burst"}', values: 0+60x4 0x15}
    promql_expr_test:
      - expr: ALERTS{alertname="SandpitSandboxesQueued", alertstate="firing"} + 0
        eval_time: 4m
        exp_samples: []
      - expr: ALERTS{alertname="SandpitSandboxesQueued", alertstate="firing"} + 0
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="SandpitSandboxesQueued", alertstate="firing", queue="full", severity="warning"}', value: 1}

  # A worker with no allowance holds no live sandboxes on purpose.
  - interval: 1m
    input_series:
      - {series: 'sandpit_worker_sandbox_reserved_bytes{instance="full"}', values: 95x30}
      - {series: 'sandpit_worker_sandbox_allowance_bytes{instance="full"}', values: 100x30}
      - {series: 'sandpit_worker_sandbox_reserved_bytes{instance="roomy"}', values: 50x30}
      - {series: 'sandpit_worker_sandbox_allowance_bytes{instance="roomy"}', values: 100x30}
      - {series: 'sandpit_worker_sandbox_reserved_bytes{instance="none"}', values: 0x30}
      - {series: 'sandpit_worker_sandbox_allowance_bytes{instance="none"}', values: 0x30}
    promql_expr_test:
      - expr: ALERTS{alertname="SandpitSandboxAllowanceLow", alertstate="firing"} + 0
        eval_time: 10m
        exp_samples: []
      - expr: ALERTS{alertname="SandpitSandboxAllowanceLow", alertstate="firing"} + 0
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="SandpitSandboxAllowanceLow", alertstate="firing", instance="full", severity="warning"}', value: 1}
