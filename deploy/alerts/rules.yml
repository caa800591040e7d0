# Prometheus alerts for Sandpit. Each has a section in docs/runbook.md.
# Every process reports the same queue and janitor series, hence the max and min over them.
groups:
  - name: sandpit
    rules:
      - alert: SandpitBacklogGrowing
        expr: |
          max by (queue) (sandpit_queue_backlog_age_seconds) > 60
          and max by (queue) (sandpit_queue_backlog) > (
            max by (queue) (sandpit_queue_backlog offset 10m) or 0 * max by (queue) (sandpit_queue_backlog))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Queue {{ $labels.queue }} gets jobs faster than its workers finish them.
          runbook: docs/runbook.md#sandpitbackloggrowing

      - alert: SandpitNoWorkers
        expr: |
          max by (queue) (sandpit_queue_workers) == 0
          or absent(sandpit_queue_workers)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker is ready for queue {{ or $labels.queue "(any)" }}.
          runbook: docs/runbook.md#sandpitnoworkers

      - alert: SandpitErrors
        expr: sum by (queue) (increase(sandpit_jobs_total{status="error"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Jobs of queue {{ $labels.queue }} used up their attempts on faults of Sandpit's own.
          runbook: docs/runbook.md#sandpiterrors

      - alert: SandpitLimitsTooLow
        expr: |
          sum by (queue, language, kind, limit) (increase(sandpit_limit_hits_total[30m])) > 10
          and sum by (queue, language, kind, limit) (increase(sandpit_limit_hits_total[30m]))
            / ignoring (limit) group_left sum by (queue, language, kind) (increase(sandpit_steps_total[30m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a fifth of {{ $labels.language }} {{ $labels.kind }} steps on {{ $labels.queue }} hit {{ $labels.limit }}.
          runbook: docs/runbook.md#sandpitlimitstoolow

      - alert: SandpitSandboxesLost
        expr: max by (queue) (sandpit_queue_sandboxes_lost) > 0
        labels: {severity: critical}
        annotations:
          summary: Faults of Sandpit's own have ended {{ $value }} live sandboxes of queue {{ $labels.queue }}.
          runbook: docs/runbook.md#sandpitsandboxeslost

      - alert: SandpitSandboxesQueued
        expr: max by (queue) (sandpit_queue_sandbox_wait_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Live sandboxes of queue {{ $labels.queue }} wait long for a worker with room.
          runbook: docs/runbook.md#sandpitsandboxesqueued

      - alert: SandpitSandboxAllowanceLow
        expr: max by (instance) (sandpit_worker_sandbox_reserved_bytes / (sandpit_worker_sandbox_allowance_bytes > 0)) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.instance }} has under 10% of its allowance for live sandboxes left.
          runbook: docs/runbook.md#sandpitsandboxallowancelow

      - alert: SandpitHostCPUSaturated
        expr: |
          sum by (instance) (rate(sandpit_host_cpu_seconds_total{mode="busy"}[5m]))
            / sum by (instance) (rate(sandpit_host_cpu_seconds_total[5m])) > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The host of {{ $labels.instance }} has no CPU to spare, so programs run slower.
          runbook: docs/runbook.md#sandpithostcpusaturated

      - alert: SandpitHostMemoryLow
        expr: max by (instance) (sandpit_host_memory_available_bytes / sandpit_host_memory_bytes) < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The host of {{ $labels.instance }} has under 10% of its memory left.
          runbook: docs/runbook.md#sandpithostmemorylow

      - alert: SandpitHostDiskLow
        expr: min by (instance) (sandpit_host_disk_available_bytes / sandpit_host_disk_bytes) < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The host of {{ $labels.instance }} has a disk with under 10% left.
          runbook: docs/runbook.md#sandpithostdisklow

      # The hour's least leaves out the peaks of large jobs.
      - alert: SandpitWorkerMemoryGrowing
        expr: |
          max by (instance) (min_over_time(process_resident_memory_bytes[1h])
            > 1.5 * min_over_time(process_resident_memory_bytes[1h] offset 3h) + 200e6)
          and on (instance) sandpit_worker_slots
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.instance }} keeps more and more memory.
          runbook: docs/runbook.md#sandpitworkermemorygrowing

      - alert: SandpitOrphans
        expr: sum(increase(sandpit_janitor_actions_total{kind="sandbox"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: The janitor had to remove sandboxes that their workers left.
          runbook: docs/runbook.md#sandpitorphans

      - alert: SandpitJanitorSilent
        expr: |
          time() - max by (part) (sandpit_janitor_last_sweep_timestamp_seconds) > 900
          or absent(sandpit_janitor_last_sweep_timestamp_seconds)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No janitor has finished a sweep of {{ or $labels.part "anything" }} lately.
          runbook: docs/runbook.md#sandpitjanitorsilent
