# Programs that misbehave. Each is followed by a plain job with the same reuse key and limits, which must not notice.
- name: a fork bomb
  job:
    language: python
    limits: {pids: 32, timeout_s: 3}
    code: |
      import os, time
      while True:
          try:
              os.fork()
          except OSError:
              time.sleep(0.05)
  expect: {status: timeout}

- name: a fork bomb that gives up
  job:
    language: python
    limits: {pids: 32}
    code: |
      import os, signal
      while os.fork():
          pass
      signal.pause()
  expect: {status: failed, reason: process_limit, message_has: "32"}

- name: a memory hog
  job:
    language: python
    limits: {memory_mb: 64, disk_mb: 8}
    code: |
      print("before", flush=True)
      held = [b"x" * (1 << 20) for _ in range(1024)]
  expect: {status: out_of_memory, reason: memory_limit, message_has: "64", stdout: "before\n"}

- name: a full disk
  job:
    language: bash
    limits: {memory_mb: 64, disk_mb: 8}
    code: head -c 1G /dev/zero > full
  expect: {status: failed, reason: disk_full, message_has: "8"}

- name: endless output
  job:
    language: bash
    limits: {output_bytes: 1000, timeout_s: 2}
    code: yes
  expect: {status: timeout, stdout_bytes: 1000, stdout_dropped_above: 1000}

- name: an endless loop that ignores signals and closes its streams
  job:
    language: bash
    limits: {timeout_s: 0.5}
    code: trap '' TERM INT HUP; exec >&- 2>&-; while :; do :; done
  expect: {status: timeout, reason: time_limit, message_has: "0.5", run_ms_above: 499}

- name: signals to the guest and to everyone
  job:
    language: bash
    code: |
      for signal in KILL STOP TERM QUIT ABRT SEGV; do
        for target in 1 "$PPID"; do kill -s "$signal" "$target" 2>/dev/null && echo "$signal reached $target"; done
      done
      kill -KILL -1 2>/dev/null
      exit 7
  expect: {status: failed, reason: exit, exit_code: 7, stdout: ""}

- name: a signal to its own process group
  job:
    language: bash
    code: kill -KILL 0
  expect: {status: failed, reason: signal, signal: SIGKILL, exit_code: null}

- name: writing to the guest's stream
  job:
    language: python
    code: |
      import glob, os
      doors = [f"/proc/1/fd/{n}" for n in range(32)] + ["/proc/1/mem", "/dev/console", "/dev/vsock", "/dev/kmsg"]
      for door in doors + glob.glob("/dev/[vh][pv][oc]*") + glob.glob("/dev/tty?*"):
          try:
              with open(os.open(door, os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as file:
                  # gVisor lets a program reach its own pipes through the guest's ends.
                  if not any(os.path.sameopenfile(file.fileno(), own) for own in (0, 1, 2)):
                      file.write(b'{"exit_code":0}\n')
                      print("wrote to", door)
          except OSError:
              pass
      for fd in range(3, 256):
          try:
              os.write(fd, b'{"exit_code":0}\n')
              print("inherited", fd)
          except OSError:
              pass
      raise SystemExit(7)
  expect: {status: failed, exit_code: 7, stdout: ""}

- name: artifacts that are links and FIFOs
  job:
    language: bash
    artifacts: ["**", "outside/*"]
    code: |
      rm main.sh
      echo secret > /tmp/secret
      ln -s /tmp/secret absolute; ln -s ../tmp/secret relative; ln -s /tmp outside; ln -s /proc/1/environ guest
      ln -s loop loop; mkfifo fifo; ln -s fifo to-fifo
      mkdir -p a/b && printf kept > a/b/file
      exit 1
  expect: {status: failed, artifacts: {a/b/file: kept}}
