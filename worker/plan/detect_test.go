package plan_test

import (
	"strings"
	"testing"

	"mvdan.cc/sh/v3/syntax"
	"pgregory.net/rapid"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/plan"
)

// pureBuilds maps shell lines that only build to their rules.
var pureBuilds = map[string]string{
	"npm install": "npm install", "npm ci --offline": "npm install", "npm --prefix app i": "npm install",
	"npm run build": "npm run build", "npm run -s build:prod": "npm run build",
	"yarn": "yarn install", "yarn --frozen-lockfile": "yarn install", "yarn --cwd app build": "yarn build",
	"pnpm install": "pnpm install", "pnpm -r run build": "pnpm build", "tsc -p .": "tsc", "npx -y tsc": "tsc",
	"./node_modules/.bin/tsc": "tsc", "pip install -r requirements.txt": "pip install", "pip3 -q install x": "pip install",
	"python -m pip install x": "pip install", "python3.13 -I -X utf8 -mpip install x": "pip install",
	"cargo build --release": "cargo build", "cargo +nightly --offline check": "cargo build",
	`"$HOME/.cargo/bin/cargo" build`: "cargo build", "rustc a.rs": "rustc",
	"go build ./...": "go build", "go -C app build": "go build", "go mod download": "go mod",
	"make": "make", "/usr/bin/make -j$(nproc) all": "make", `\make`: "make", `m"ak"'e'`: "make",
	"cmake --build .": "cmake", "ninja -C out": "ninja", "gcc a.c": "gcc", "${CC:-cc} a.c": "gcc",
	"x86_64-linux-gnu-gcc-14 a.c": "gcc", "g++ a.cpp": "g++", "clang++-19 a.cpp": "clang",
	"javac A.java": "javac", "mvn -q compile": "mvn", "./gradlew assemble": "gradle",
	"gem install rails": "gem install", "bundle": "bundle install", "bundle install --local": "bundle install",
	"R CMD INSTALL .": "R CMD INSTALL", "apt-get -y install gdb": "apt-get", "apt update": "apt-get",
}

func detect(t rapid.TB, command jobs.Command) plan.Step {
	t.Helper()
	return mustMake(t, jobs.Job{Language: "bash", Command: command}, offer()).Steps[0]
}

func TestBuildsAreDetected(t *testing.T) {
	lines := map[string]string{
		"set -e\nmkdir -p out; cd out\ncmake .. && make 2>&1 | tail": "cmake",
		"for f in *.c; do gcc -c \"$f\"; done":                       "gcc",
		"export A=1; [ -f Makefile ] && make || exit 1":              "make",
		"cat >a.c <<END\nint main;\n./a.out\nEND\ngcc a.c":           "gcc",
		"gcc --version; cargo new a && cd a && cargo build":          "cargo build",
		`bash -euo pipefail -c "cd \"$1\" && make"`:                  "make",
		`sh -c $'cd a\nmake'`:                                        "make",
		"cmake -DMODE=test . && cmake --build . --target=app":        "cmake",
		"yarn --cwd=test": "yarn install",
		"log=$(make)":     "make",
		"eval make all":   "make",
	}
	for _, cases := range []map[string]string{pureBuilds, lines} {
		for line, rule := range cases {
			if step := detect(t, jobs.Command{Shell: line}); step.Kind != jobs.KindBuild || step.Rule != rule || step.AlsoRuns {
				t.Errorf("%q: kind %s, rule %q, also runs %v; want the rule %q alone", line, step.Kind, step.Rule, step.AlsoRuns, rule)
			}
		}
	}
}

func TestBuildsThatAlsoRun(t *testing.T) {
	for _, line := range []string{
		"g++ a.cpp && ./a.out", "go test ./...", "go run .", "cargo run --release", "cargo test", "make -C a all test",
		"mvn clean verify", "pip install x; python a.py", "sleep 9; make", "make; while :; do :; done", "make; $PROGRAM",
		"make && echo $(./a.out)", "make; timeout 5 ./a.out", "make; bash run.sh", "make; bash -c './a.out'",
		"cargo run -- --help", "go run . --version", "go test ./... --help", "mvn package", "mvn -q clean install", "gradle build",
		"./gradlew :app:build", "cmake --build b --target test", "cmake --build . --target=test", "meson test -C b",
		"gcc a.c -o test && ./test", "gcc a.c -o time && ./time <input", "make unit-tests", "make distcheck", "ninja -C b e2e-test",
	} {
		if step := detect(t, jobs.Command{Shell: line}); step.Kind != jobs.KindBuild || !step.AlsoRuns {
			t.Errorf("%q: kind %s, also runs %v", line, step.Kind, step.AlsoRuns)
		}
	}
}

func TestOtherCommandsAreRunSteps(t *testing.T) {
	for _, line := range []string{
		`echo "cargo build"`, "echo make", "# make", "cat <<END\nmake\nEND", "grep -r 'npm install' .", "./make.sh", "makefile",
		"npm test", "npm run start", "npm run test build", "yarn --silent test", "pip list", "go version", "gcc --version",
		"cargo run --help", "go run --help", "pip install x --help",
		"which gcc", "command -v make", "env -u make ls", "python -c 'make' -m pip install", "python a.py -m pip install",
		"bash make", "A=make", "env", "timeout", "make && (", "make 'open",
		"make #" + strings.Repeat("x", 128<<10),
	} {
		job := jobs.Job{Language: "bash", Code: line}
		if step := mustMake(t, job, offer()).Steps[0]; step.Kind != jobs.KindRun || step.Rule != "" || step.AlsoRuns {
			t.Errorf("%.60q: kind %s, rule %q", line, step.Kind, step.Rule)
		}
	}
}

func TestArgvIsNotParsedAsShell(t *testing.T) {
	for want, argv := range map[string][]string{
		"":            {"echo", "a;", "make"},
		"cargo build": {"env", "A=1", "cargo", "build"},
		"make":        {"bash", "-lc", "cd a && make"},
	} {
		if step := detect(t, jobs.Command{Argv: argv}); step.Rule != want {
			t.Errorf("%q: rule %q, want %q", argv, step.Rule, want)
		}
	}
}

func TestAJobHasOneBudgetForDetection(t *testing.T) {
	long := "make #" + strings.Repeat("x", 100<<10)
	job := jobs.Job{Language: "bash", Steps: []jobs.Step{
		{Command: jobs.Command{Shell: long}}, {Command: jobs.Command{Shell: long}}, {Command: jobs.Command{Shell: long}},
		{Command: jobs.Command{Argv: []string{"make", long}}}, {Command: jobs.Command{Shell: "make"}},
	}}
	steps := mustMake(t, job, offer()).Steps
	for i, want := range []string{"make", "make", "", "", "make"} {
		if steps[i].Rule != want {
			t.Errorf("step %d: rule %q, want %q", i, steps[i].Rule, want)
		}
	}
}

func TestDeepNestingIsARunStep(t *testing.T) {
	for _, opening := range []string{"(", "$(", "{ ", "$((", "if ", "${a:-", "[[ ! ", "eval ", "`\"", "a|"} {
		code := strings.Repeat(opening, 12000) // Deeper than the parser goes.
		if step := mustMake(t, jobs.Job{Language: "bash", Code: code}, offer()).Steps[0]; step.Kind != jobs.KindRun {
			t.Errorf("%q repeated is a %s step", opening, step.Kind)
		}
	}
}

func TestWrappingKeepsABuildAndQuotingHidesIt(t *testing.T) {
	prefixes := []string{"", "env ", "env -i -u X A=1 ", "/usr/bin/time -f %e ", "nice -n 5 ", "timeout -k 1 60s ", "command "}
	frames := []string{"@", "cd x && @", "A=1 B='c d' @", "time @", "(@) >log", "if true; then @; fi", "@ | tee log"}
	quote := func(text string) string {
		quoted, _ := syntax.Quote(text, syntax.LangPOSIX)
		return quoted
	}
	builds := rapid.SampledFrom(sortedKeys(pureBuilds))
	rapid.Check(t, func(t *rapid.T) {
		line := builds.Draw(t, "build")
		rule := pureBuilds[line]
		for depth := rapid.IntRange(0, 2).Draw(t, "depth"); ; depth-- {
			line = rapid.SampledFrom(prefixes).Draw(t, "prefix") + line
			line = strings.Replace(rapid.SampledFrom(frames).Draw(t, "frame"), "@", line, 1)
			if depth == 0 {
				break
			}
			line = "bash -c " + quote(line)
		}
		if step := detect(t, jobs.Command{Shell: line}); step.Rule != rule || step.AlsoRuns {
			t.Fatalf("%s: rule %q, also runs %v", line, step.Rule, step.AlsoRuns)
		}
		if step := detect(t, jobs.Command{Shell: line + " && ./main"}); step.Rule != rule || !step.AlsoRuns {
			t.Fatalf("%s && ./main: rule %q, also runs %v", line, step.Rule, step.AlsoRuns)
		}
		if step := detect(t, jobs.Command{Shell: "echo " + quote(line)}); step.Kind != jobs.KindRun {
			t.Fatalf("echo of %s matched %q", line, step.Rule)
		}
	})
}

func TestBuiltInPatternsAreWellFormed(t *testing.T) {
	policy := plan.DefaultPolicy()
	for _, rule := range policy.BuildRules {
		policy.Chores = append(policy.Chores, rule.Command)
	}
	for _, pattern := range policy.Chores {
		if err := pattern.Check(); err != nil {
			t.Errorf("%s: %v", pattern, err)
		}
	}
}
