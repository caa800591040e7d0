# Jobs that use each default image as an agent would. The last step must succeed with this
# stdout and no stderr, unless `exit`, `signal` or `limit` says how it must end.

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

- name: the image has its tools, and no setuid file but sudo, which does not work
  job:
    language: bash
    code: |
      find /usr -type f -perm /6000
      sudo true 2>/dev/null && echo "sudo works"
      for tool in awk curl git jq make rg tar which; do command -v $tool >/dev/null || echo "no $tool"; done
      grep -c -m1 'BEGIN CERTIFICATE' /etc/ssl/certs/ca-certificates.crt
      nproc
  stdout: "/usr/bin/sudo\n1\n1\n"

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

- name: iostream is precompiled too, and other headers may follow it
  job:
    language: cpp
    env: {SUNPRO_DEPENDENCIES: headers}
    code: |
      #include <iostream>
      #include <bits/stdc++.h>
      int main() { std::cout << std::map<int, int>{{1, 2}}[1] << std::system("grep -q stl_map.h headers && ! grep istream.tcc headers"); }
  stdout: "20"

- name: a macro that comes first still changes iostream
  job:
    language: cpp
    code: |
      #define _GLIBCXX_USE_CXX11_ABI 0
      #include <iostream>
      int main() { std::cout << sizeof(std::string); }
  stdout: "8"

- name: SandboxFusion's flags use stdc++.h too, and find OpenSSL and Boost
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

- name: matplotlib draws Chinese, Japanese and Korean under seaborn, and in a desktop's font
  job:
    language: python
    code: |
      import os, seaborn, matplotlib.pyplot as plt
      seaborn.set_theme()
      plt.title("销量 グラフ 한글", weight="bold")
      plt.savefig("a.pdf")
      plt.rcParams["font.sans-serif"] = ["SimHei"]
      plt.figure().suptitle("銷量")
      plt.savefig("a.png")
      print([name for _, _, names in os.walk(os.environ["HOME"]) for name in names])
  stdout: "[]\n"

- name: python starts with no module of a package
  job:
    language: python
    command: [python3, -c, "import sys; print([name for name, it in sys.modules.items() if 'dist-packages' in str(it)])"]
  stdout: "[]\n"

- name: dpkg finds nothing amiss, and apt has only the sources that its package suggests
  job:
    language: python
    command: |
      dpkg --audit; apt-get -qq -o Debug::NoLocking=1 check
      dpkg --search /usr/bin/rg
      apt-config dump | grep -i 'acquire::.*\(proxy\|cainfo\)'
      find /etc/apt/sources.list* /etc/apt/apt.conf.d /var/lib/apt /var/cache/apt -type f -printf '%f\n' | sort | xargs
  stdout: "ripgrep: /usr/bin/rg\n01autoremove 70debconf debian.sources sandpit\n"

- name: typescript has await at the top level beside require, import.meta and a file of its own
  job:
    language: ts
    code: |
      #!/usr/bin/env node
      import { six } from './six';
      const fs = require('fs');
      for await (const seven of [Promise.resolve(7)]) console.log(six * seven);
      const { basename } = await import('node:path');
      console.log(basename(import.meta.url), require.main === module, [3, 1, 2].toSorted().findLast(n => n < 3), fs.existsSync('six.ts'));
    files: [{path: six.ts, content: "export const six = 6"}]
  stdout: "42\nmain.js true 2 true\n"

- name: a type error fails the build, beside await at the top level too
  job: {language: ts, code: "const n: string = await 1", build_only: true}
  exit: 2
  stdout: "main.ts(1,7): error TS2322: Type 'number' is not assignable to type 'string'.\n"

- name: typescript has a type for every global of its Node, and for each of their members
  job:
    language: ts
    files:
      - path: list.js
        content: |
          const old = /^(__|\$|_|(caller|arguments|constructor)$)/;
          const members = (it) => Object.getOwnPropertyNames(it ?? 0).filter(name => /^\w+$/.test(name) && !old.test(name));
          for (const name of members(globalThis)) console.log(`${name};`);
          for (const name of 'Object Array String Number Math Map Set Promise RegExp Symbol Atomics Intl ArrayBuffer Uint8Array'.split(' ')) {
            for (const member of members(globalThis[name])) console.log(`${name}.${member};`);
            for (const member of members(globalThis[name].prototype)) console.log(`${name}.prototype.${member};`);
          }
    command: node list.js >main.ts && sandpit-tsc --target es2022 --lib esnext --skipLibCheck --module node16 --typeRoots /usr/share/nodejs/@types --types node main.ts
    kind: build

- name: go finds a race, with the standard library compiled for that
  job:
    language: go
    files:
      - {path: go.mod, content: "module race\n"}
      - {path: race_test.go, content: "package race\nimport \"testing\"\nfunc TestRace(*testing.T) { n, c := 0, make(chan int); go func() { n++; c <- 0 }(); n++; <-c }"}
    command: go test -x -race 2>log | grep -c 'DATA RACE'; grep -c '/compile .* -p runtime ' log || true
  stdout: "1\n0\n"

- name: java finds main past comments, strings and a public class with none, and knows its limits
  job:
    language: java
    code: |
      package org.example; // public class Wrong {
      @SuppressWarnings({"unused"}) public final class Solution { static String text = "}\" class B {" + '{'; }
      /* class C { void main() {} } */
      class Checker {
        static int depth(int n) { return n == 0 ? 0 : 1 + depth(n - 1); }
        public static void main(String[] args) {
          var runtime = Runtime.getRuntime();
          System.out.println(runtime.availableProcessors() + " " + (runtime.maxMemory() >> 26) + " " + depth(100000) + " " + Helper.WORD);
        }
      }
    files: [{path: Helper.java, content: "package org.example; class Helper { static String WORD = \"é\"; }"}]
  stdout: "1 2 100000 é\n"

- name: maven asks the proxy that the environment names
  job:
    language: java
    env: {https_proxy: "http://127.0.0.1:3128", no_proxy: "localhost,::1"}
    files:
      - path: pom.xml
        content: |
          <project><modelVersion>4.0.0</modelVersion><artifactId>a</artifactId>
            <parent><groupId>g</groupId><artifactId>p</artifactId><version>1</version></parent>
            <repositories><repository><id>central</id><url>https://127.0.0.1:8443</url></repository></repositories>
          </project>
    command: |
      perl -MIO::Socket::INET -e '$proxy = IO::Socket::INET->new(LocalAddr => "127.0.0.1:3128", Listen => 1); fork and exit; $c = $proxy->accept; print scalar <$c>'
      mvn -q validate >/dev/null; ls .cache/maven
  stdout: "CONNECT 127.0.0.1:8443 HTTP/1.1\r\ng\n"

- name: R reads its input, plots, and installs in the workspace
  job:
    language: R
    files:
      - {path: six/DESCRIPTION, content: "Package: six\nVersion: 1.0\n"}
      - {path: six/NAMESPACE, content: "export(six)\n"}
      - {path: six/R/six.R, content: "six <- 6\n"}
    steps:
      - command: [Rscript, -e, 'install.packages("six", repos = NULL, quiet = TRUE)']
      - command: [Rscript, -e, 'png("a.png"); plot(MASS::cats$Bwt); cat(six::six * scan("stdin", quiet = TRUE))']
    stdin: "7"
  stdout: "42"

- name: what gem installs is in the workspace, and ruby prints at once
  job:
    language: ruby
    files:
      - {path: six.gemspec, content: "Gem::Specification.new('six', '1') { |s| s.summary = s.author = 'a'; s.files = ['lib/six.rb'] }"}
      - {path: lib/six.rb, content: "SIX = 6"}
    steps:
      - command: gem build six.gemspec && gem install --local six-1.gem && rm -r lib
      - command: [ruby, -e, "require 'six'; puts SIX * 7; Process.kill(:KILL, $$)"]
  stdout: "42\n"
  signal: SIGKILL

- name: ruby starts in little memory, by each of its names
  job:
    language: ruby
    code: |
      system(RbConfig.ruby, "-e", "p 1", exception: true); system("rake --version && irb --version", out: File::NULL, exception: true)
    limits: {memory_mb: 128}
  stdout: "1\n"

- name: sudo works where the root is writable
  job: {language: bash, writable_root: true, code: sudo id -un}
  stdout: "root\n"

- name: root's pip installs for everyone, in front of a package of the image
  job:
    language: python
    user: root
    writable_root: true
    code: |
      import zipfile
      with zipfile.ZipFile("requests-99-py3-none-any.whl", "w") as wheel:
          wheel.writestr("requests.py", "")
          wheel.writestr("requests-99.dist-info/METADATA", "Metadata-Version: 2.1\nName: requests\nVersion: 99\n")
          wheel.writestr("requests-99.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
          wheel.writestr("requests-99.dist-info/RECORD", "")
    command: python main.py && pip install -q *.whl && runuser -u sandpit -- python -c 'import requests; print(requests.__file__)'
  stdout: "/usr/local/lib/python3.13/dist-packages/requests.py\n"

- name: root's npm installs for everyone
  job:
    language: node
    user: root
    writable_root: true
    files:
      - {path: six/package.json, content: '{"name": "six", "version": "1.0.0", "bin": "index.js"}'}
      - {path: six/index.js, content: "#!/usr/bin/env node\nmodule.exports = 6"}
    command: npm install -g --install-links ./six >/dev/null && rm -r six && command -v six && runuser -u sandpit -- node -p 'require("six")'
  stdout: "/usr/local/bin/six\n6\n"
