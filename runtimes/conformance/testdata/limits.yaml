# Each limit alone: what is within it works, what is past it does not, and no limit stands in for another.
- name: memory within the limit can be used, and is measured
  job:
    language: python
    limits: &small {memory_mb: 96, disk_mb: 200}
    # The peak is exact only if it lasts until the guest's next look.
    code: import time; held = b"x" * (70 << 20); time.sleep(0.3); print(len(held) >> 20)
  expect: {status: succeeded, stdout: "70\n", peak_memory_mb_above: 69, peak_memory_mb_below: 97}

- name: files do not use up memory
  job:
    language: python
    limits: *small
    code: |
      for path in ("big", "/tmp/big"):
          with open(path, "wb") as file:
              for _ in range(75):
                  file.write(bytes(1 << 20))
      print(len(b"x" * (50 << 20)) >> 20)
  expect: {status: succeeded, stdout: "50\n"}

- name: spare disk is not extra memory
  job:
    language: python
    limits: *small
    code: |
      import time
      held = b"x" * (170 << 20)
      time.sleep(20)
  expect: {status: out_of_memory, reason: memory_limit, message_has: "96"}

- name: spare disk is not extra memory for a moment either
  job:
    language: python
    limits: *small
    code: b"x" * (170 << 20)
  expect: {status: out_of_memory}

- name: shared memory is memory
  job:
    language: python
    limits: *small
    code: |
      import mmap, time
      held = mmap.mmap(-1, 170 << 20)
      for at in range(0, len(held), 4096):
          held[at] = 1
      time.sleep(20)
  expect: {status: out_of_memory}

- name: memory is counted over all processes
  job:
    language: python
    limits: *small
    code: |
      import os, time
      os.fork()
      os.fork()
      held = b"x" * (45 << 20)
      time.sleep(20)
  expect: {status: out_of_memory}

- name: pages that processes share count once
  job:
    language: python
    limits: *small
    code: |
      import os, time
      held = b"x" * (50 << 20)
      for _ in range(4):
          if os.fork() == 0:
              time.sleep(0.5)
              os._exit(0)
      print([os.wait()[1] for _ in range(4)])
  expect: {status: succeeded, stdout: "[0, 0, 0, 0]\n"}

- name: spare memory is not extra disk, and a program may cope with a full one
  job:
    language: bash
    limits: &tight {disk_mb: 8, pids: 24}
    code: |
      head -c 5M /dev/zero > a && echo first
      head -c 5M /dev/zero > b || echo full
      rm b
      head -c 2M /dev/zero > /tmp/c && echo freed
  expect: {status: succeeded, stdout: "first\nfull\nfreed\n", stderr_has: No space left}

- name: disk is one limit for the workspace and tmp
  job:
    language: bash
    limits: *tight
    code: head -c 5M /dev/zero > a && head -c 5M /dev/zero > /tmp/b
  expect: {status: failed, reason: disk_full, message_has: "8"}

- name: input files do not use up the disk
  job:
    language: bash
    limits: {disk_mb: 1}
    files: [{path: input, content: x}]
    code: head -c 900K input > copy && wc -c < copy
  repeat: {files.0.content: 900000}
  expect: {status: succeeded, stdout: "900000\n"}

- name: processes up to the limit can be used
  job:
    language: python
    limits: *tight
    code: |
      import os, signal
      count = 1
      try:
          while count < 100:
              if os.fork() == 0:
                  signal.pause()
              count += 1
      except BlockingIOError:
          print(count)
  expect: {status: succeeded, stdout: "24\n"}

- name: threads count as processes
  job:
    language: python
    limits: *tight
    code: |
      import threading
      for _ in range(100):
          threading.Thread(target=threading.Event().wait, daemon=True).start()
  expect: {status: failed, reason: process_limit, message_has: "24"}

- name: cpu is capped over all processes, and measured
  job:
    language: bash
    limits: {cpus: 0.2, timeout_s: 3}
    code: |
      while :; do :; done &
      while :; do :; done
  expect: {status: timeout, cpu_ms_above: 20, cpu_ms_below: 1000}

- name: the output limit is for each stream
  job:
    language: bash
    limits: {output_bytes: 4}
    code: printf 12345678; printf abcd >&2
  expect: {status: succeeded, stdout: "1278", stdout_dropped: 4, stderr: abcd, stderr_dropped: 0}

- name: a build gets more, and the next step is back under the run limits
  job:
    language: python
    limits: {memory_mb: 64}
    build_limits: {memory_mb: 256}
    files:
      - {path: hog.py, content: 'import time; held = b"x" * (120 << 20); time.sleep(0.3); print(len(held) >> 20)'}
      - {path: Makefile, content: "built:\n\tpython3 hog.py > built\n\tchmod 755 built\n\tln -s built link\n"}
    steps:
      - command: make -s
      - command: test -x built && test -L link && test built -nt hog.py && cat link
      - command: python3 hog.py
  expect:
    status: out_of_memory
    message_has: "64"
    steps:
      - {kind: build, status: succeeded, peak_memory_mb_above: 119}
      - {kind: run, status: succeeded, stdout: "120\n", peak_memory_mb_below: 64}
      - {kind: run, status: out_of_memory}

- name: CPU time is counted over processes that have ended
  job:
    language: bash
    limits: {cpu_s: 0.5}
    code: |
      trap '' CHLD
      while :; do (for ((i = 0; i < 2000; i++)); do :; done); done
  expect: {status: timeout, reason: cpu_limit, message_has: "cpu_s, of 0.5 s", signal: SIGKILL, cpu_ms_above: 499, cpu_ms_below: 5000}
