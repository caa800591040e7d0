# The built-in profiles, as they would be written under `languages` in the config file.
# An image's tag is the hash of its recipe in runtimes/images, whose tests hold the two together.

python:
  aliases: [py, python3, py3]
  extensions: [.py]
  image: sandpit/python:c0dce0b3a9d3
  shell: bash
  main: main.py
  check: [python3, -c, "compile(open('main.py', 'rb').read(), 'main.py', 'exec')"]
  run: [python3, main.py]
  ahead: python
  preloadable: [numpy, pandas]
  env:
    # What was printed before a timeout would otherwise die in the buffer.
    # To Python any value means no buffer. With this one, the default image buffers bursts.
    PYTHONUNBUFFERED: adaptive
    # Bytecode in a kept workspace can outlive a source file that is replaced within a second.
    PYTHONDONTWRITEBYTECODE: "1"
    PYTHON_CPU_COUNT: "{cpus}"
    OPENBLAS_NUM_THREADS: "{cpus}"
    MKL_NUM_THREADS: "{cpus}"
  offline_env: {PIP_RETRIES: "0"}

bash:
  aliases: [sh, shell]
  extensions: [.sh, .bash]
  image: sandpit/bash:3e0de5c02d76
  shell: bash
  main: main.sh
  code_is_shell: true
  check: [bash, -n, main.sh]
  run: [bash, main.sh]

node:
  aliases: [js, javascript, nodejs, node.js]
  extensions: [.js, .mjs, .cjs]
  image: &node-image sandpit/node:b4c78dc1f68d
  shell: bash
  main: main.js
  check: [node, --check, main.js]
  run: [node, main.js]
  ahead: node
  env: &node-env
    # Left to itself, V8 gives up at a fraction of the memory that it may use.
    NODE_OPTIONS: --max-old-space-size={memory_mb}
  offline_env: &node-offline {NPM_CONFIG_FETCH_RETRIES: "0"}

typescript:
  aliases: [ts]
  extensions: [.ts]
  image: *node-image
  shell: bash
  main: main.ts
  # Only the default image has sandpit-tsc, which adds await at the top level.
  build: >-
    exec "$(command -v sandpit-tsc || echo tsc)" --target es2022 --lib esnext --module node16 --moduleDetection force
    --skipLibCheck --typeRoots node_modules/@types,/usr/share/nodejs/@types --types node main.ts
  # SandboxFusion runs tsx, which drops the types and checks none.
  run_code_build:
    - node
    - -e
    - |
      const ts = require('typescript'), compilerOptions = {target: 'es2022', module: 'commonjs', esModuleInterop: true};
      for (const fileName of fs.readdirSync('.', {recursive: true}).filter(name => /(?<!\.d)\.ts$/.test(name))) {
        const {outputText, diagnostics} = ts.transpileModule(fs.readFileSync(fileName, 'utf8'), {fileName, compilerOptions, reportDiagnostics: true});
        process.stderr.write(ts.formatDiagnostics(diagnostics, ts.createCompilerHost({})));
        if (diagnostics.length == 0) fs.writeFileSync(fileName.replace(/ts$/, 'js'), outputText);
        else if (fileName == 'main.ts') process.exitCode = 1;
      }
  run: [node, main.js]
  ahead: node
  env: *node-env
  offline_env: *node-offline

c:
  extensions: [.c]
  image: &gcc-image sandpit/gcc:2d349ff50ff0
  shell: bash
  main: main.c
  build: [gcc, -std=gnu17, -O2, -pipe, -pthread, -o, main, main.c, -lm]
  run: [./main]
  stdio: true
  # AddressSanitizer otherwise refuses to start behind the library that keeps printed lines.
  env: &gcc-env {ASAN_OPTIONS: verify_asan_link_order=0}

cpp:
  aliases: [c++, cxx, cc]
  extensions: [.cpp, .cc, .cxx, .c++]
  image: *gcc-image
  shell: bash
  main: main.cpp
  build: [g++, -std=gnu++20, -O2, -pipe, -pthread, -o, main, main.cpp]
  # SandboxFusion does not optimize, and its older g++ lets a function end without returning a value.
  run_code_build: [g++, -std=c++17, -fno-unreachable-traps, -pipe, -o, main, main.cpp, -lcrypto, -lssl, -lpthread]
  run: [./main]
  stdio: true
  env: *gcc-env

go:
  aliases: [golang]
  extensions: [.go]
  image: sandpit/go:a6baadc445dd
  shell: bash
  main: main.go
  build: if [ -f go.mod ]; then set -- .; else set -- *.go; fi; exec go build -ldflags='-s -w' -o main "$@"
  run: [./main]
  env:
    GOMAXPROCS: "{cpus}"
    # Millions of bytes are 95% of the limit. The rest is for what the collector does not count.
    GOMEMLIMIT: "{memory_mb}000000"

rust:
  aliases: [rs]
  extensions: [.rs]
  image: sandpit/rust:dda977320769
  shell: bash
  main: main.rs
  build: [rustc, --edition=2021, -O, -Cstrip=debuginfo, -o, main, main.rs]
  # SandboxFusion gives no flags, so the edition is 2015 and an overflow panics.
  run_code_build: [rustc, -Cstrip=debuginfo, -o, main, main.rs]
  run: [./main]
  env: {CARGO_BUILD_JOBS: "{cpus}", RAYON_NUM_THREADS: "{cpus}", RUST_TEST_THREADS: "{cpus}"}
  offline_env: {CARGO_NET_RETRY: "0"}

java:
  aliases: [jvm]
  extensions: [.java]
  image: sandpit/java:512ff183bf1e
  shell: bash
  main: Main.java
  # javac wants a public class in a file of its name, and java wants the name of the class that has main.
  build:
    - perl
    - "-0777"
    - -ne
    - |
      s{//[^\n]*|/\*.*?\*/|""".*?(?<!\\)"""|"(?:\\.|[^"\\\n]++)*+"|'(?:\\.|[^'\\\n])+'}{ }gs;
      my ($package, $public, @mains) = (/^\s*package\s+([^\s;]+)/ ? "$1." : '', 'Main');
      while (/([^;{}]*)(\{(?:[^{}]++|(?2))*+\})/g) {
        my ($head, $body) = ($1, $2);
        my ($name) = $head =~ /(?<![.\w])(?:class|enum|interface|record)\s+([\w\$\x80-\xff]+)/ or next;
        $public = $name if $head =~ /\bpublic\b/;
        push @mains, $name if $body =~ /\bvoid\s+main\s*\(/;
      }
      my ($main) = (grep($_ eq $public, @mains), grep($_ eq 'Main', @mains), @mains, $public);
      my $source = $public eq 'Main' ? 'Main.java' : ".classes/$public.java";
      exec 'sh', '-ec', q{
        rm -rf .classes && mkdir .classes
        [ "$1" = Main.java ] || cp Main.java "$1"
        echo "-Xss64m -cp .classes:.:$(printf %s: *.jar) $2" >.classes/run
        set -- "$1"
        for file in *.java; do [ "$file" = Main.java ] || set -- "$@" "./$file"; done
        exec javac -encoding UTF-8 -cp '.:*' -d .classes "$@"
      }, 'build', $source, $package . $main;
    - Main.java
  # SandboxFusion compiles and runs Main whatever the code holds, with assertions on.
  run_code_build: >-
    jars=.:/usr/share/java/javatuples.jar$(find . -name '*.jar' -printf :%p) && mkdir -p .classes && echo "-ea -cp \"$jars\" Main" >.classes/run &&
    exec javac -cp "$jars" Main.java
  run: [java, "@.classes/run"]
  # A JVM cannot see its sandbox's limits, and does not read the proxy's variables.
  env:
    JAVA_TOOL_OPTIONS: >-
      -XX:MaxRAM={memory_mb}m -XX:MaxRAMPercentage=75 -XX:ActiveProcessorCount={cpus} -XX:-UsePerfData
      -Dhttp.proxyHost=127.0.0.1 -Dhttp.proxyPort=13128 -Dhttps.proxyHost=127.0.0.1 -Dhttps.proxyPort=13128
  offline_env:
    JAVA_TOOL_OPTIONS: -XX:MaxRAM={memory_mb}m -XX:MaxRAMPercentage=75 -XX:ActiveProcessorCount={cpus} -XX:-UsePerfData

r:
  aliases: [rscript]
  extensions: [.r]
  image: sandpit/r:b222250e35e9
  shell: bash
  main: main.R
  check: [Rscript, -e, 'invisible(parse("main.R"))']
  run: [Rscript, main.R]
  env: {MC_CORES: "{cpus}"}

ruby:
  aliases: [rb]
  extensions: [.rb]
  image: sandpit/ruby:8948d2986113
  shell: bash
  main: main.rb
  check: [ruby, -c, main.rb]
  run: [ruby, main.rb]
  env: {MT_CPU: "{cpus}"}
  offline_env: {BUNDLE_RETRY: "0"}
