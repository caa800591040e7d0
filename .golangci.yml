version: "2"

run:
  build-tags: [faults]
  timeout: 15m
  allow-parallel-runners: true

formatters:
  enable: [gofmt]

linters:
  default: standard
  enable:
    - bodyclose
    - depguard
    - durationcheck
    - errorlint
    - godox
    - nolintlint
    - unconvert
    - usestdlibvars
  exclusions:
    presets: [std-error-handling]
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
    errcheck:
      exclude-functions:
        - (github.com/jackc/pgx/v5.Tx).Rollback
    depguard:
      # Imports run one way: cmd -> deploy -> worker -> store, runtimes -> jobs; and store -> migrations.
      rules:
        jobs:
          files: ["${base-path}/jobs/**", "!$test"]
          list-mode: lax
          allow: [github.com/sandpit-run/sandpit/jobs]
          deny: &ours
            - pkg: github.com/sandpit-run/sandpit
              desc: imports run one way, cmd -> deploy -> worker -> store, runtimes -> jobs, and store -> migrations
        leaves:
          files: ["${base-path}/jobs/*.go", "${base-path}/migrations/**", "!$test"]
          list-mode: lax
          allow: [github.com/sandpit-run/sandpit/jobs/internal/strictjson]
          deny: *ours
        runtimes:
          files: ["${base-path}/runtimes/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/sandpit-run/sandpit/jobs$
            - github.com/sandpit-run/sandpit/runtimes
          deny: *ours
        store:
          files: ["${base-path}/store/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/sandpit-run/sandpit/jobs
            - github.com/sandpit-run/sandpit/migrations
            - github.com/sandpit-run/sandpit/store
          deny: *ours
        worker:
          files: ["${base-path}/worker/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/sandpit-run/sandpit/jobs
            - github.com/sandpit-run/sandpit/runtimes
            - github.com/sandpit-run/sandpit/store
            - github.com/sandpit-run/sandpit/worker
          deny: *ours
        back-ends:
          files:
            - "!$test"
            - "!${base-path}/cmd/internal/app/**"
            - "!${base-path}/cmd/sandpit-guest/**"
            - "!${base-path}/deploy/test/testenv/**"
            - "!${base-path}/runtimes/docker/**"
            - "!${base-path}/runtimes/microvm/**"
            - "!${base-path}/runtimes/native/**"
          deny:
            - pkg: github.com/sandpit-run/sandpit/runtimes/docker
              desc: only cmd/internal/app names a back end
            - pkg: github.com/sandpit-run/sandpit/runtimes/microvm
              desc: only cmd/internal/app names a back end
            - pkg: github.com/sandpit-run/sandpit/runtimes/native
              desc: only cmd/internal/app names a back end
        docker-client:
          files: ["!$test", "!${base-path}/runtimes/docker/**"]
          deny:
            - pkg: github.com/docker/docker
              desc: the Docker client stays inside runtimes/docker
        sql:
          # The embedded server is only asked whether it is up, and testenv only makes databases.
          files:
            - "!$test"
            - "!${base-path}/store/**"
            - "!${base-path}/migrations/**"
            - "!${base-path}/deploy/devstack/**"
            - "!${base-path}/deploy/test/testenv/**"
          deny:
            - pkg: github.com/jackc/pgx
              desc: all SQL is in store and migrations

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
