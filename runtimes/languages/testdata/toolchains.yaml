# Jobs that use each default image as an agent would. The last step must succeed with this
# stdout and no stderr, unless `limit` names what must stop it.

- name: python plots with pandas and matplotlib
  job:
    language: python
    code: |
      import os, pandas, matplotlib.pyplot as plt
      pandas.DataFrame({"a": [1, 3, 2]}).plot(title="$x^2$")
      plt.savefig("plot.png")
      plt.show()
      print(open("plot.png", "rb").read(4)[1:].decode(), os.cpu_count(), len(os.listdir("/proc/self/task")))
  stdout: "PNG 1 1\n"

- name: what pip installs is in the workspace, and pytest finds it
  job:
    language: python
    files:
      - path: wheel_maker.py
        content: |
          import zipfile
          with zipfile.ZipFile("greet-1-py3-none-any.whl", "w") as wheel:
              wheel.writestr("greet.py", "def main():\n    print('hello')\n")
              wheel.writestr("greet-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greet\nVersion: 1\n")
              wheel.writestr("greet-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
              wheel.writestr("greet-1.dist-info/entry_points.txt", "[console_scripts]\ngreet = greet:main\n")
              wheel.writestr("greet-1.dist-info/RECORD", "")
      - {path: test_greet.py, content: "import greet\ndef test_main():\n    greet.main()\n"}
    steps:
      - command: python wheel_maker.py && pip install greet-1-py3-none-any.whl
      - command: pytest -q >/dev/null && greet
  stdout: "hello\n"

- name: the image has no setuid file, and has its tools
  job:
    language: bash
    code: |
      find /usr -type f -perm /6000
      for tool in awk curl jq make tar which; do command -v $tool >/dev/null || echo "no $tool"; done
      grep -c -m1 'BEGIN CERTIFICATE' /etc/ssl/certs/ca-certificates.crt
      nproc
  stdout: "1\n1\n"

- name: node runs a module
  job: {language: js, code: "import os from 'node:os'; console.log(await Promise.resolve(os.userInfo().username))"}
  stdout: "sandpit\n"

- name: node's heap ends at the memory limit
  job: {language: node, code: "const all = []; for (;;) all.push(Array(1e5).fill(1.5))", limits: {memory_mb: 128}}
  limit: memory

- name: npm installs and builds with tsc
  job:
    language: node
    files:
      - {path: package.json, content: '{"scripts": {"build": "npx tsc --lib es5 app.ts"}, "dependencies": {"six": "file:six"}}'}
      - {path: six/package.json, content: '{"name": "six", "version": "1.0.0"}'}
      - {path: six/index.js, content: "module.exports = 6"}
      - {path: app.ts, content: "declare const require: any; export const answer: number = require('six') * 7"}
    steps:
      - command: npm install && npm run build
      - command: [node, -p, "require('./app').answer"]
  stdout: "42\n"

- name: typescript knows node's types
  job:
    language: ts
    code: "import fs from 'fs'; const name: string = fs.readFileSync(0, 'utf8'); console.log(name.at(-1))"
    stdin: ab
  stdout: "b\n"

- name: make builds C and C++
  job:
    language: c
    files:
      - {path: a.c, content: "int main(void) { return 0; }"}
      - {path: b.cpp, content: "#include <cstdio>\nint main() { std::puts(\"b\"); }"}
    steps: [{command: make a b}, {command: ./a && ./b}]
  stdout: "b\n"

- name: lines printed before a sudden end are kept, in C++
  job:
    language: c++
    code: "#include <iostream>\n#include <unistd.h>\nint main() { std::cout << \"so far\\n\"; _exit(0); }"
  stdout: "so far\n"

# The compiler lists every header that it reads, and so none that was precompiled.
- name: the profile's flags use the precompiled stdc++.h, which can be included twice
  job:
    language: cpp
    env: {SUNPRO_DEPENDENCIES: headers}
    code: |
      #include <bits/stdc++.h>
      #include <bits/stdc++.h>
      #include <termios.h>
      #pragma GCC optimize("O3,unroll-loops")
      int main() { return std::system("grep -c termios.h headers >/dev/null && ! grep stl_vector.h headers"); }

- name: SandboxFusion's flags use it too, and find OpenSSL and Boost
  job:
    language: cpp
    code: |
      #include <bits/stdc++.h>
      #include <boost/any.hpp>
      #include <openssl/sha.h>
      int main() { std::cout << boost::any_cast<int>(boost::any(+*SHA256(nullptr, 0, nullptr))); }
    command: g++ -H -std=c++17 -fno-unreachable-traps main.cpp -o test -lcrypto -lssl -lpthread 2>&1 | grep -c '^! '; ./test
  stdout: "1\n227"

- name: std::format works as ever beside stdc++.h
  job:
    language: cpp
    code: |
      #include <bits/stdc++.h>
      int main() {
        std::string (*format)(std::string_view, std::format_args) = std::vformat;
        int six = 6;
        std::cout << std::format("{:>3} ", 42) << format("{:#x}", std::make_format_args(six));
      }
  stdout: " 42 0x6"

- name: a macro above stdc++.h still reaches the library
  job:
    language: cpp
    code: "#define NDEBUG\n#include <bits/stdc++.h>\nint main() { assert(false); }"

- name: other flags still reach a program with stdc++.h
  job:
    language: cpp
    code: |
      #include <bits/stdc++.h>
      [[gnu::noinline]] bool grows(int n) { return n + 1 > n; }
      int main(int count, char **) { std::printf("%ld %d\n", __cplusplus, grows(INT_MAX - 1 + count)); }
    command: for flags in -std=gnu++20 -std=c++11; do g++ $flags -O2 -pthread -fwrapv main.cpp && ./a.out; done
  stdout: "202002 0\n201103 0\n"

- name: a slow solution times out though it is built in the same step
  job:
    language: c
    code: "#include <unistd.h>\nint main(void) { pause(); }"
    command: gcc main.c && ./a.out
    limits: {timeout_s: 1}
  limit: time

- name: go compiles only the job's own packages, and only once
  job:
    language: go
    code: "package main\nimport (\"fmt\"; \"math/big\")\nfunc main() { fmt.Println(big.NewInt(200)) }"
    steps:
      - command: go build -x -o main main.go 2>first
      - command: "true"
      - command: go build -x -o again main.go 2>second; grep -c '/compile ' first second; ./again
  stdout: "first:1\nsecond:0\n200\n"

- name: go tests a module
  job:
    language: go
    files:
      - {path: go.mod, content: "module sum\n"}
      - {path: sum_test.go, content: "package sum\nimport \"testing\"\nfunc TestSum(*testing.T) {}"}
    command: go test | head -1
  stdout: "PASS\n"

- name: go code is built with the files beside it
  job:
    language: go
    code: "package main\nfunc main() { greet() }"
    files: [{path: greet.go, content: "package main\nimport \"os\"\nfunc greet() { os.Stdout.WriteString(\"hi\") }"}]
  stdout: hi

- name: cargo builds
  job:
    language: rust
    steps: [{command: cargo init -q --name hello && cargo build}, {command: target/debug/hello}]
  stdout: "Hello, world!\n"

- name: go's collector knows the memory limit, under go run too
  job:
    language: go
    code: "package main\nimport (\"fmt\"; \"runtime/debug\")\nfunc main() { fmt.Println(debug.SetMemoryLimit(-1)) }"
    command: go run main.go
    build_limits: {memory_mb: 1000}
  stdout: "1000000000\n"

- name: the tools know older zone names and common locales
  job:
    language: bash
    code: |
      for zone in US/Pacific Asia/Calcutta Europe/Kiev Japan PRC EST5EDT CET; do TZ=$zone date -d @0 +%z; done | xargs
      for name in en_US en_IN de_DE ja_JP; do LC_ALL=$name.UTF-8 date -d @0 +%A; done | xargs
      printf '%s\n' b A a B | LC_ALL=en_GB.UTF-8 sort | xargs
      for name in $(locale -a); do LC_ALL=$name locale >/dev/null; done
  stdout: "-0800 +0530 +0300 +0900 +0800 -0500 +0100\nThursday Thursday Donnerstag 木曜日\na A b B\n"

- name: C++ knows older zone names and common locales
  job:
    language: cpp
    code: |
      #include <chrono>
      #include <iostream>
      int main() {
        std::cout.imbue(std::locale("de_DE.UTF-8"));
        std::cout << std::chrono::locate_zone("Asia/Calcutta")->get_info(std::chrono::sys_seconds{}).offset.count();
      }
  stdout: "19.800"

- name: node knows older zone names and common locales
  job: {language: node, code: "console.log(new Date(0).getHours(), (1234.5).toLocaleString())", env: {TZ: US/Eastern, LC_ALL: de_DE.UTF-8}}
  stdout: "19 1.234,5\n"

- name: go knows older zone names
  job:
    language: go
    code: "package main\nimport (\"fmt\"; \"time\")\nfunc main() { fmt.Println(time.Unix(0, 0).Hour()) }"
    env: {TZ: US/Eastern}
  stdout: "19\n"
