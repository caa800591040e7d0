# What a process finds around it. Python and Node cases run in each way that an interpreter can start.
- name: stdin can be sized, mapped, rewound and opened again, but not changed
  job:
    language: python
    stdin: "one\ntwo\n"
    code: |
      import mmap, os, sys
      print(os.fstat(0).st_size, os.path.isfile("/dev/stdin"), mmap.mmap(0, 0, prot=mmap.PROT_READ)[4:7], input())
      sys.stdin.seek(0)
      print(sys.stdin.read().split(), open("/dev/stdin").read().split())
      for change in lambda: os.write(0, b"x"), lambda: os.truncate("/dev/stdin", 0), lambda: os.fchmod(0, 0o666):
          try:
              change()
              print("changed")
          except OSError:
              pass
  expect: {status: succeeded, stdout: "8 True b'two' one\n['one', 'two'] ['one', 'two']\n"}

- name: absent stdin is an empty file
  job:
    language: python
    code: |
      import os, sys
      print(os.fstat(0).st_size, os.path.isfile("/dev/stdin"), sys.stdin.seek(0), repr(open("/dev/stdin").read()))
  expect: {status: succeeded, stdout: "0 True 0 ''\n"}

- name: Node reads stdin by name and as a stream
  job:
    language: node
    stdin: "1 2\n3\n"
    code: |
      const fs = require('fs');
      console.log(fs.fstatSync(0).size, fs.readFileSync('/dev/stdin', 'utf8').length);
      require('readline').createInterface({ input: process.stdin }).on('line', (line) => console.log(line));
  expect: {status: succeeded, stdout: "6 6\n1 2\n3\n"}

- name: a large stdin is neither memory nor disk
  job:
    language: bash
    limits: {memory_mb: 16, disk_mb: 1}
    stdin: "xxxxxxxxxxxxxxx\n"
    code: head -c 900K /dev/zero > full && sleep 0.1 && wc -l
  repeat: {stdin: 1310720}
  expect: {status: succeeded, stdout: "1310720\n", peak_memory_mb_below: 16}

- name: a chain of filters drains
  job:
    language: bash
    code: |
      exec > >(sort -rn | head -2 | tee top)
      seq 1000
    artifacts: [top]
  expect: {status: succeeded, stdout: "1000\n999\n", artifacts: {top: "1000\n999\n"}}

- name: a child drains although the program crashed and left a daemon
  job:
    language: python
    code: |
      import os, subprocess
      subprocess.Popen(["sleep", "1000"], start_new_session=True)
      child = subprocess.Popen(["tac"], stdin=subprocess.PIPE)
      child.stdin.write(b"1\n2\n")
      child.stdin.flush()
      os.abort()
  expect: {status: failed, signal: SIGABRT, stdout: "2\n1\n"}

- name: a busy leftover neither holds the job open nor makes it a timeout
  job:
    language: bash
    limits: {timeout_s: 2}
    code: "while :; do :; done & echo started"
  expect: {status: succeeded, stdout: "started\n", run_ms_below: 3000}

- name: the stack's limit is the memory limit, and a program can change it
  job:
    language: python
    code: |
      import resource, threading
      print(resource.getrlimit(resource.RLIMIT_STACK)[0] >> 20)
      threads = [threading.Thread(target=threading.Barrier.wait, args=[barrier]) for barrier in [threading.Barrier(100)] * 100]
      [thread.start() for thread in threads], [thread.join() for thread in threads]
      for limit in 1 << 20, 1 << 30, resource.RLIM_INFINITY:
          resource.setrlimit(resource.RLIMIT_STACK, (limit, resource.RLIM_INFINITY))
  expect: {status: succeeded, stdout: "256\n"}

- name: nearly all memory can be stack, and endless recursion ends
  job:
    language: c
    files:
      - path: deep.c
        content: |
          #include <stdio.h>
          #include <stdlib.h>
          long down(long n) { volatile char pad[1000]; pad[0] = 1; return n ? down(n - 1) + pad[0] : 0; }
          int main(int, char **args) { printf("%ld\n", down(atol(args[1]))); }
    steps:
      - command: gcc -O1 -o deep deep.c
      - command: [./deep, "230000"]
      - command: ./deep 100000 | cat
      - command: ulimit -s 1024; ./deep 2000; echo $?
      - command: [./deep, "-1"]
  expect:
    steps:
      - {status: succeeded}
      - {status: succeeded, stdout: "230000\n", peak_memory_mb_above: 150}
      - {status: succeeded, stdout: "100000\n"}
      - {status: succeeded, stdout: "139\n"}
      # The stack and the memory run out together, and either may be seen first.
      - {status_in: [failed, out_of_memory], signal_in: [SIGSEGV, SIGKILL]}

- name: a program can start a session
  job:
    language: python
    code: |
      import os
      os.setsid()
      print(os.getsid(0) == os.getpgrp() == os.getpid())
  expect: {status: succeeded, stdout: "True\n"}

- name: a program can move between process groups
  job:
    language: python
    code: |
      import os, subprocess
      first, child = os.getpgrp(), subprocess.Popen(["sleep", "1000"])
      os.setpgid(0, 0)
      print(os.getpgrp() == os.getpid())
      os.setpgid(0, first)
      child.kill()
  expect: {status: succeeded, stdout: "True\n"}

- name: a signal to the group reaches the program and its children
  job:
    language: python
    code: |
      import os, signal, subprocess
      signal.signal(signal.SIGTERM, lambda *_: print("caught"))
      for group in 0, os.getpgrp():
          child = subprocess.Popen(["sleep", "1000"])
          os.killpg(group, signal.SIGTERM)
          print(child.wait())
      # gVisor fails these at random if the group holds a process of another user.
      for _ in range(100):
          os.killpg(0, 0)
  expect: {status: succeeded, stdout: "caught\n-15\ncaught\n-15\n"}

- name: one process is enough
  job:
    language: bash
    limits: {pids: 1}
    command: [echo, alone]
  expect: {status: succeeded, stdout: "alone\n"}

- name: a small process limit holds, and is the program's alone
  job:
    language: bash
    limits: {pids: 4}
    code: exec dash -c 'for i in 1 2 3 4 5 6; do sleep 1000 & echo $i; done'
  expect: {status: failed, stdout: "1\n2\n3\n"}

- name: a script signals its group by its own id
  job:
    language: bash
    code: sleep 1000 & trap '' TERM; kill -- -$$; wait $!; echo $?
  expect: {status: succeeded, stdout: "143\n"}

- name: a shell command can start a session
  job:
    language: python
    command: python3 -c 'import os; os.setsid()'
  expect: {status: succeeded}

- name: Node's clocks agree with each other
  idle_before_s: 3
  job:
    language: node
    code: |
      const { Worker, isMainThread, workerData } = require('worker_threads');
      const before = performance.now();
      const clocks = {
        uptime: process.uptime() * 1000, mark: performance.mark('a').startTime, measure: performance.measure('b').duration,
        since: performance.measure('c', { start: 0 }).duration, event: new Event('d').timeStamp, node: performance.nodeTiming.duration,
        origin: Date.now() - performance.timeOrigin, json: Date.now() - performance.toJSON().timeOrigin,
      };
      const after = performance.now();
      // Node reads its two origins one after the other, so they differ a little in a plain start too.
      console.log(Object.keys(clocks).filter((name) => clocks[name] < before - 1000 || clocks[name] > after + 1000));
      if (isMainThread) new Worker(__filename, { workerData: performance.timeOrigin });
      else console.log(performance.timeOrigin === workerData);
  expect: {status: succeeded, stdout: "[]\n[]\ntrue\n"}

- name: Python's clocks leave out the wait for the job
  idle_before_s: 3
  job:
    language: python
    code: |
      import time
      began = time.monotonic()
      import logging
      logged = logging.makeLogRecord({}).relativeCreated / 1000
      print(logged <= time.monotonic() - began + 0.1)
  expect: {status: succeeded, stdout: "True\n"}

- name: a job's own numpy.py wins
  job:
    language: python
    files: [{path: numpy.py, content: print("mine")}]
    code: import numpy
  expect: {status: succeeded, stdout: "mine\n"}

- name: a brief peak is seen
  job:
    language: python
    code: |
      import time
      block = b"x" * (100 << 20)
      time.sleep(0.2)
      del block
  expect: {status: succeeded, peak_memory_mb_above: 95, peak_memory_mb_below: 135}

- name: a small program's peak is small
  job:
    language: node
    limits: {memory_mb: 128}
    code: console.log(1)
  expect: {status: succeeded, peak_memory_mb_above: 2, peak_memory_mb_below: 64}

- name: many entries move to a step with a small disk, and leave it its own
  job:
    language: python
    limits: {disk_mb: 1}
    steps:
      - kind: build
        command: [python3, -c, "import os\nfor i in range(2000): os.mkdir(f'd{i}'), os.symlink('x', f'd{i}/s'), open(f'f{i}', 'w').close()"]
      - command: [python3, -c, "import os\nfor i in range(4000): open(f'g{i}', 'w').close()\nprint(len(os.listdir()))"]
  expect: {status: succeeded, stdout: "8000\n"}

- name: many entries are started from with a small disk, and move on
  before:
    - id: entries
      language: python
      kind: build
      code: |
        import os
        for i in range(4000): os.mkdir(f"d{i}"), os.symlink("x", f"d{i}/s"), open(f"f{i}", "w").close()
      keep_workspace: true
  job:
    language: bash
    from: entries
    limits: {disk_mb: 1}
    steps:
      - command: touch new
      - {command: ls -U | wc -l, limits: {memory_mb: 64}}
  expect: {status: succeeded, stdout: "8002\n"}

# An interpreter that waits has already asked whether its script is a package.
- name: a script that is a zip file
  job: {language: python, command: [python3, main.py], files: [{path: main.py, base64: UEsDBBQAAAAAAAAAIQCbXshrDwAAAA8AAAALAAAAX19tYWluX18ucHlwcmludCgicGFja2VkIilQSwECFAMUAAAAAAAAACEAm17Iaw8AAAAPAAAACwAAAAAAAAAAAAAAgAEAAAAAX19tYWluX18ucHlQSwUGAAAAAAEAAQA5AAAAOAAAAAAA}]}
  expect: {status: succeeded, stdout: "packed\n"}

- name: a script that is a folder
  job: {language: python, command: [python3, main.py], files: [{path: main.py/__main__.py, content: "print('packed')"}]}
  expect: {status: succeeded, stdout: "packed\n"}
