# A config file that uses every setting. Name yours in SANDPIT_CONFIG, and give it only those that you need.

# The defaults for run steps and for build steps, and their ceilings. A built-in default above a ceiling is lowered to it.
# Any job can ask for a build step, so lower both ceilings. One for cpu_s also holds for the steps that set none.
limits: {timeout_s: 30}
build_limits: {timeout_s: 600}
max_limits: {timeout_s: 120, memory_mb: 2048}
max_build_limits: {timeout_s: 900, memory_mb: 4096}
# The ceiling for the sum of one job's timeouts.
max_job_s: 7200

# These two hold for every language, and mean the same as in a profile.
env: {TZ: Europe/Berlin}
mounts: []

# Under a built-in name, a profile changes only the settings that it gives: mappings are merged, and lists are replaced.
# Config files had java, r and ruby before they were built in. So with image or extends those three start afresh,
# and any profile may take their aliases and extensions, which a search of the history therefore does not know.
languages:
  php:
    # Any Linux image. It is pulled when it is missing, and is required unless the profile extends another.
    image: php:8.4-cli
    # Each alias and extension belongs to one profile.
    aliases: [php8]
    extensions: [.php]
    # The file that code is saved as, and the command that runs it. Without them, jobs must use command or steps.
    # A command is a list, or a string for the shell.
    main: main.php
    run: [php, main.php]
    # What build_only runs where there is no build.
    check: [php, -l, main.php]
    # It runs string commands. This is the default in a new profile, or once image is changed.
    shell: /bin/sh

  analysis:
    # Start from a built-in profile or an earlier one, without its aliases and extensions.
    extends: python
    limits: {memory_mb: 1024}
    build_limits: {memory_mb: 4096}
    # These lie under the job's variables. {cpus} and {memory_mb} stand for the step's limits.
    env: {POLARS_MAX_THREADS: "{cpus}"}
    # These are added for a step with no network.
    offline_env: {HF_HUB_OFFLINE: "1"}
    # The package caches of a job that names none.
    caches: []
    # Folders of the Docker daemon's host, which every job of the language can read. Links in source are followed at start,
    # and file systems that are mounted below it are not included. A worker in a container needs the folder at the same path.
    # System folders, whole homes and folders that hold a socket, pipe or device are refused. One that appears later can be used.
    mounts: [{source: /srv/datasets, target: /data}]
    # Start the interpreter before the job arrives: python, node, or "" for no. It needs run: [interpreter, script],
    # and must be given again when run is changed.
    ahead: python
    # The modules that Python's fork server imports once.
    preload: [numpy]
    # Up to 8 that it loads ahead of a job whose main file begins by importing them. Give it again when image or run is changed.
    preloadable: [numpy, pandas, scipy]

  cpp:
    build: [g++, -std=c++23, -O2, -o, main, main.cpp]
    # /run_code uses this in place of build. Give it again when image, main, build or run is changed.
    run_code_build: [g++, -std=c++17, -o, main, main.cpp]
    # The program prints through the C library. Outside the default C image, stdbuf -oL then starts it. Give it again when run is changed.
    stdio: true

  # Look for builds in code, as in a command.
  bash: {code_is_shell: true}

  rust: {disabled: true}

# The first rule that matches a command makes its step a build, and these come before the built-in ones.
# A pattern's first word matches the program's name, without its folder, and each further word the next argument.
# Options are skipped, and so is a word after one, unless it matches. a|b* matches either glob. ... matches any arguments,
# and the word after it can also match an option's value. More arguments may follow, unless the pattern ends with $.
build_rules:
  - {name: zig test, command: zig test|run, also_runs: true}
  - {name: zig, command: zig build*}
  - command: bazel ... build
# Beside a build, these commands do not count as running something else.
chores: [git status|diff]

# A queue's list narrows SANDPIT_EGRESS_ALLOW. An empty one allows nothing.
queues:
  evals: {egress_allow: []}
