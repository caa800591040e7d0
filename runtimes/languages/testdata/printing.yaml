# What a program prints must arrive whole and in order, however it ends. `count` stands for the
# lines 0, 1, 2 and so on before `stdout`: enough of them to be a burst, and so to be buffered.

- name: python keeps part of a line, and bytes, at a kill
  job: {language: python, code: "import os, sys\nprint('a', end='')\nsys.stdout.buffer.write(b'b')\nos.kill(os.getpid(), 9)"}
  stdout: ab
  signal: SIGKILL

- name: python's streams are of the usual kinds
  job:
    language: python
    code: "import sys\nfor s in sys.stdout, sys.stderr: print(type(s).__name__, type(s.buffer).__name__, s.name, s.mode, s.encoding)"
  stdout: "TextIOWrapper BufferedWriter <stdout> w utf-8\nTextIOWrapper BufferedWriter <stderr> w utf-8\n"

- name: python keeps a burst at a segfault
  job: {language: python, code: "import ctypes\nfor i in range(5000): print(i)\nctypes.string_at(0)"}
  count: 5000
  signal: SIGSEGV

- name: python keeps a burst at an abort, under a command
  job: {language: python, code: "import os\nfor i in range(5000): print(i)\nos.abort()", command: python main.py}
  count: 5000
  signal: SIGABRT

- name: python keeps a burst at os._exit
  job: {language: python, code: "import os\nfor i in range(5000): print(i)\nos._exit(0)"}
  count: 5000

- name: python's burst arrives while the program runs on
  job:
    language: python
    code: "for i in range(5000): print(i)\nwhile True: pass"
    command: exec 3< <(python main.py); head -5000 <&3
  count: 5000

- name: python keeps a burst at a timeout, inside one long operation
  job: {language: python, code: "for i in range(5000): print(i)\nsum(range(10**15))", limits: {timeout_s: 8}}
  count: 5000
  limit: time

- name: python keeps a burst when memory runs out
  job: {language: python, code: "import time\nfor i in range(5000): print(i)\nheld = []\nwhile True: held.append(b'x' * 2**20); time.sleep(0.002)"}
  count: 5000
  limit: memory

- name: python's bursts stay in order with children, forks, stderr, a prompt and an exec
  job:
    language: python
    stdin: "typed\n"
    command: python main.py 2>&1
    code: |
      import itertools, os, subprocess, sys
      numbers = itertools.count()
      def burst(file=sys.stdout):
          for _ in range(1000): print(next(numbers), file=file)
      burst(); subprocess.run(["echo", str(next(numbers))])
      burst(); os.system(f"echo {next(numbers)}")
      burst(); burst(sys.stderr)
      for _ in range(3):
          burst()
          if os.fork() == 0:
              burst(); os._exit(0)
          os.wait(); list(itertools.islice(numbers, 1000))
      burst(); print(input("? "))
      os.execvp("echo", ["echo", "end"])
  count: 11002
  stdout: "? typed\nend\n"

- name: python's lines stay in order as buffering comes and goes
  job:
    language: python
    code: |
      import sys, time
      for i in range(100000):
          print(i)
          if i % 500 == 0: time.sleep(0.01)
      sys.stdout.close()
  count: 100000

- name: python's streams can be wrapped again
  job:
    language: python
    code: "import io, sys\nsys.stdout = io.TextIOWrapper(sys.stdout.detach(), write_through=True)\nfor i in range(5000): print(i)"
  count: 5000

- name: python buffers a burst, unless the job says not to
  job:
    language: python
    code: |
      import sys
      print(any(print(i) or not sys.stdout.write_through for i in range(1000)), file=sys.stderr)
    command: python main.py 2>&1 >/dev/null; PYTHONUNBUFFERED=1 python main.py 2>&1 >/dev/null
  stdout: "True\nFalse\n"

- name: C keeps a burst at each sudden end, and in order with children
  job:
    language: c
    command: gcc main.c && ulimit -s 8192 && for end in segv stack abort exit kill exec thread; do ./a.out $end | cmp - <(seq 0 4000); done 2>&1 | grep -c cmp; true
    code: |
      #include <pthread.h>
      #include <signal.h>
      #include <stdio.h>
      #include <stdlib.h>
      #include <string.h>
      #include <sys/wait.h>
      #include <unistd.h>
      void burst(int from) { for (int i = from; i < from + 1000; i++) printf("%d\n", i); }
      int down(int n) { return down(n + 1) + 1; }
      int main(int, char **argv) {
        burst(0);
        system("echo 1000");
        burst(1001);
        if (!fork()) { burst(2001); exit(0); }
        wait(NULL);
        burst(3001);
        if (!strcmp(argv[1], "segv")) *(volatile int *)0 = 1;
        if (!strcmp(argv[1], "stack")) down(0);
        if (!strcmp(argv[1], "abort")) abort();
        if (!strcmp(argv[1], "exit")) _exit(0);
        if (!strcmp(argv[1], "kill")) raise(SIGKILL);
        if (!strcmp(argv[1], "exec")) execlp("true", "true", NULL);
        pthread_exit(NULL);
      }
  stdout: "0\n"

- name: C++ buffers a burst, which arrives while the program runs on
  job:
    language: cpp
    command: g++ main.cpp && exec 3< <(./a.out) && head -20001 <&3
    code: |
      #include <iostream>
      #include <stdio_ext.h>
      int main() {
        bool buffered = false;
        for (int i = 0; i < 20000; i++) { std::cout << i << '\n'; buffered |= __fpending(stdout) > 0; }
        std::cout << buffered << '\n';
        for (volatile bool on = true; on;) {}
      }
  count: 20000
  stdout: "1\n"

- name: C's small writes are not garbled, before and after it starts threads
  job:
    language: c
    command: gcc -O2 main.c && ./a.out | cmp - <(seq 0 599999) && echo same
    code: |
      #include <pthread.h>
      #include <stdio.h>
      pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
      int next;
      void *print(void *unused) {
        for (int i = 0; i < 200000; i++) {
          char line[16];
          pthread_mutex_lock(&turn);
          int length = sprintf(line, "%d", next++);
          if (i % 2) puts(line);
          else fwrite(line, 1, length, stdout), putchar('\n');
          pthread_mutex_unlock(&turn);
        }
        return unused;
      }
      int main(void) {
        pthread_t other;
        print(NULL);
        pthread_create(&other, NULL, print, NULL);
        print(NULL);
        return pthread_join(other, NULL);
      }
  stdout: "same\n"

- name: C's unlocked output is not garbled
  job:
    language: c
    code: |
      #include <stdio.h>
      int main(void) {
        for (int i = 0; i < 150000; i++) { printf("%d", i); putchar_unlocked('\n'); }
      }
  count: 150000

- name: sanitizers report, and keep a burst
  job:
    language: c
    code: |
      #include <stdio.h>
      #include <stdlib.h>
      int main(void) {
        for (int i = 0; i < 5000; i++) printf("%d\n", i);
        return ((volatile char *)malloc(1))[1];
      }
    command: gcc -fsanitize=address,undefined main.c && ASAN_OPTIONS=symbolize=0 ./a.out 2>report; grep -om1 heap-buffer-overflow report
  count: 5000
  stdout: "heap-buffer-overflow\n"

- name: a correct program passes the sanitizers
  job:
    language: c
    code: |
      #include <stdio.h>
      const char *__asan_default_options(void) { return "detect_stack_use_after_return=1"; }
      int main(void) { for (int i = 0; i < 5000; i++) printf("%d\n", i); }
    command: gcc -fsanitize=address,undefined main.c && ./a.out
  count: 5000

- name: node loses nothing at process.exit or a crash
  job:
    language: node
    code: |
      console[process.argv[2]]("7".repeat(499999));
      if (process.argv[3]) process.kill(process.pid, "SIGKILL");
      process.exit(0);
    command: |
      slowly() { sleep 1; wc -c; }
      node main.js log | slowly
      NODE_OPTIONS= node main.js error 2>&1 | slowly
      (node main.js log crash | slowly) 2>/dev/null
      node -e 'child_process.fork("main.js", ["log"])' | slowly
  stdout: "500000\n500000\n500000\n500000\n"

- name: typescript loses nothing at process.exit
  job: {language: ts, code: "console.log([...Array(150000).keys()].join('\\n')); process.exit(0)"}
  count: 150000

- name: many small writes arrive whole
  job: {language: bash, code: "for ((i = 0; i < 3000; i++)); do echo $i; ((i % 1000)) || sleep 0.05; done"}
  count: 3000
