# The settings of a worker with no config file, as they would be written in one.

# cpu_s has no default and no ceiling. A ceiling for it also holds for the steps that set none.
limits: {timeout_s: 15, memory_mb: 256, cpus: 0.5, pids: 128, disk_mb: 128, output_bytes: 1048576}
build_limits: {timeout_s: 300, memory_mb: 2048, cpus: 2, pids: 512, disk_mb: 1024, output_bytes: 1048576}
max_limits: &ceilings {timeout_s: 3600, memory_mb: 16384, cpus: 16, pids: 4096, disk_mb: 16384, output_bytes: 16777216}
max_build_limits: *ceilings
max_job_s: 21600

# nproc obeys this too, so `make -j$(nproc)` follows the limit.
env: {OMP_NUM_THREADS: "{cpus}"}

# The first rule that matches a command counts.
build_rules:
  - {name: npm install, command: npm install|i|ci|clean-install|add|update|rebuild}
  - {name: npm run build, command: npm run|run-script build*|compile*}
  - {name: yarn install, command: yarn install|add|$}
  - {name: yarn build, command: yarn build*|compile*}
  - {name: yarn build, command: yarn run build*|compile*}
  - {name: pnpm install, command: pnpm install|i|add|update|rebuild}
  - {name: pnpm build, command: pnpm build*|compile*}
  - {name: pnpm build, command: pnpm run build*|compile*}
  - {name: tsc, command: tsc}
  - {name: tsc, command: yarn|pnpm tsc}
  - {name: tsc, command: npm|yarn|pnpm exec|run tsc}

  - {name: pip install, command: "pip|pip[0-9]* install|wheel|download"}
  - {name: pip install, command: uv pip install|sync}
  - {name: uv sync, command: uv sync|add|build}
  - {name: poetry install, command: poetry install|add|build}
  - {name: setup.py, command: "python|python[0-9]* setup.py build*|install|develop|bdist*"}
  - {name: venv, command: venv|virtualenv}

  - {name: cargo test, command: cargo test|t|bench|nextest, also_runs: true}
  - {name: cargo run, command: cargo run|r, also_runs: true}
  - {name: cargo build, command: cargo build|b|check|c|clippy|doc|fetch|install|rustc|vendor}
  - {name: rustc, command: rustc}

  - {name: go test, command: go test, also_runs: true}
  - {name: go run, command: go run|generate, also_runs: true}
  - {name: go build, command: go build|install|vet}
  - {name: go mod, command: go mod download|tidy|vendor}
  - {name: go get, command: go get}

  - {name: make test, command: "make|gmake ... test*|check*|run*|bench*|*-test|*-tests|unittest*|*check", also_runs: true}
  - {name: make, command: make|gmake}
  - {name: configure, command: configure}
  - {name: cmake test, command: cmake ... test|check|run|bench, also_runs: true}
  - {name: cmake, command: cmake}
  - {name: meson test, command: meson test, also_runs: true}
  - {name: meson, command: meson setup|compile}
  - {name: ninja test, command: "ninja ... test*|check*|run*|bench*|*-test|*-tests|unittest*|*check", also_runs: true}
  - {name: ninja, command: ninja}
  - {name: gcc, command: "gcc|cc|gcc-[0-9]*|*-gcc|*-gcc-[0-9]*"}
  - {name: g++, command: "g++|c++|g++-[0-9]*|*-g++|*-g++-[0-9]*"}
  - {name: clang, command: "clang|clang++|clang-[0-9]*|clang++-[0-9]*"}

  - {name: javac, command: javac}
  - {name: mvn test, command: "mvn|mvnw ... test|*-test|*:test|package|verify|install|deploy|exec:*|*:run", also_runs: true}
  - {name: mvn, command: mvn|mvnw}
  - {name: gradle test, command: "gradle|gradlew ... test|check|build|run|*:test|*:check|*:build|*:run|*Test|*Run", also_runs: true}
  - {name: gradle, command: gradle|gradlew}

  - {name: gem install, command: gem install|update|build}
  - {name: bundle install, command: bundle|bundler install|add|update|$}
  - {name: R CMD check, command: R CMD check, also_runs: true}
  - {name: R CMD INSTALL, command: R CMD INSTALL|build}

  - {name: apt-get, command: apt-get|apt update|install|upgrade|dist-upgrade|full-upgrade|build-dep}

# Beside a build, these commands do not count as running something else.
chores: [":", "\\[", ar, basename, cat, cd, chmod, cp, date, dirname, echo, exit, "false", grep, head, ln, ls, mkdir,
         mktemp, mv, nproc, pkg-config, popd, printf, pushd, pwd, rm, set, strip, tail, tar, tee, test, touch,
         "true", umask, unset, unzip, wc, which,
         cargo new|init|add|clean, go mod init|edit, go env|version, npm init|config]
