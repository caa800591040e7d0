# A forked Python may exit without the interpreter's teardown. Each case leaves one thing that only the teardown does.
# A function or a class ties the script's globals into a cycle, which only the collector can free.
- name: an open file is flushed
  job: {language: python, artifacts: [out], code: "file = open('out', 'w'); file.write('kept')"}
  expect: &kept {status: succeeded, artifacts: {out: kept}}

- name: an open file is flushed beside a function
  job:
    language: python
    artifacts: [out]
    code: |
      file = open("out", "w")
      def main(): file.write("kept")
      main()
  expect: *kept

- name: an open file is flushed where a module of Python's holds it
  job: {language: python, artifacts: [out], code: "import os; os.file = open('out', 'wb'); os.file.write(b'kept')"}
  expect: *kept

- name: an open file is flushed after sys.exit
  job:
    language: python
    artifacts: [out]
    code: |
      import sys
      file = open("out", "w")
      def main(): file.write("kept"), sys.exit(3)
      main()
  expect: {status: failed, exit_code: 3, artifacts: {out: kept}}

- name: an open file is flushed though the exit functions are cleared
  job:
    language: python
    artifacts: [out]
    code: |
      import atexit
      file = open("out", "w")
      def main(): file.write("kept"), atexit._clear()
      main()
  expect: *kept

- name: a second file on stdout is flushed
  job: {language: python, code: "out = open(1, 'w', closefd=False); out.write('last')"}
  expect: &last {status: succeeded, stdout: last, stderr: ""}

- name: a replaced stdout is flushed
  job: {language: python, artifacts: [out], code: "import sys; sys.stdout = open('out', 'w'); print(end='kept')"}
  expect: *kept

- name: a buffered stdout is flushed after the exit functions
  job: {language: python, code: "import atexit, sys; sys.stdout.reconfigure(write_through=False); atexit.register(print, end='last')"}
  expect: *last

- name: __del__ runs
  job:
    language: python
    code: |
      class Last:
          __slots__ = ()
          def __del__(self): print(end="last")
      last = Last()
  expect: *last

- name: __del__ runs in a module of the job's
  job:
    language: python
    files: [{path: helper.py, content: "class Last:\n    def __del__(self): print(end='last')\nlast = Last()\n"}]
    code: import helper
  expect: *last

- name: __del__ runs with the collector frozen and off
  job:
    language: python
    code: |
      import gc
      last = type("Last", (), {"__del__": staticmethod(__import__("functools").partial(print, end="last"))})()
      gc.disable(), gc.freeze()
  expect: *last

- name: exit functions run, last first
  job: {language: python, code: "import atexit; atexit.register(print, end='st'); atexit.register(print, end='la')"}
  expect: *last

- name: weakref.finalize runs
  job: {language: python, code: "import weakref; held = {1}; weakref.finalize(held, print, end='last')"}
  expect: *last

- name: a weak reference's callback runs
  job: {language: python, code: "import os, sys, _weakref; held = {1}; sys.ref = _weakref.ref(held, eval('lambda _: write(1, b\"last\")', {'write': os.write}))"}
  expect: *last

- name: a generator's finally runs
  job:
    language: python
    code: |
      def numbers():
          try: yield 1
          finally: print(end="last")
      held = numbers()
      next(held)
  expect: *last

- name: a thread is waited for
  job:
    language: python
    code: |
      import threading
      threading.Thread(target=lambda: (threading.main_thread().join(), print(end="last"))).start()
  expect: *last

- name: the C library's buffers are flushed
  job:
    language: python
    artifacts: [out]
    code: |
      import ctypes
      libc = ctypes.CDLL(None)
      libc.fopen.restype = ctypes.c_void_p
      libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(b"out", b"w")))
  expect: *kept

- name: a temporary file is removed
  job:
    language: python
    artifacts: ["*.tmp", out]
    code: |
      import tempfile
      held = tempfile.NamedTemporaryFile(dir=".", suffix=".tmp")
      with open("out", "w") as file: file.write("kept")
  expect: *kept

- name: an exit code is kept
  job: {language: python, code: "raise SystemExit(7)"}
  expect: {status: failed, exit_code: 7}

- name: an exit code is kept though the script has removed its own name
  job: {language: python, code: "globals().clear(); raise SystemExit('why')"}
  expect: {status: failed, exit_code: 1, stderr: "why\n"}

- name: an exception fails
  job: {language: python, code: "1 / 0"}
  expect: {status: failed, exit_code: 1, stderr_has: ZeroDivisionError}

- name: an exception fails under a hook of the job's
  job: {language: python, code: "import sys; sys.excepthook = slice; 1 / 0"}
  expect: {status: failed, exit_code: 1, stderr: ""}

- name: an interrupt ends on its signal
  job: {language: python, code: "raise KeyboardInterrupt"}
  expect: {status: failed, signal: SIGINT}

- name: a closed stdout is no failure
  job: {language: python, code: "import sys; print(end='last'); sys.stdout.close()"}
  expect: *last

- name: output for a closed descriptor fails
  job: {language: python, code: "import io, os, sys; io.BufferedWriter.write(sys.stdout.buffer, b'lost'); os.close(1)"}
  expect: {status: failed, exit_code: 120, stderr_has: Bad file descriptor}

- name: output for a full stdout fails
  job: {language: python, code: "import io, os, sys; io.BufferedWriter.write(sys.stdout.buffer, b'lost'); os.dup2(os.open('/dev/full', os.O_WRONLY), 1)"}
  expect: {status: failed, exit_code: 120, stderr_has: No space left}

- name: a weak reference calls a function that is built in
  job: {language: python, code: "import _weakref, sys; thing = {1}; sys.reference = _weakref.ref(thing, print)"}
  expect: {status: succeeded, stdout_has: "<weakref at"}
