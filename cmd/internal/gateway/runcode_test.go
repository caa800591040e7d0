package gateway_test

import (
	"fmt"
	"maps"
	"net/http"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/fusion"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/worker"
)

func testRunCode(t *testing.T, client apiClient) {
	type fields = map[string]any
	outline := func(step *fusion.RunCodeStep) string {
		if step == nil {
			return "null"
		}
		return step.Status + ":" + asJSON(t, step.ReturnCode)
	}
	for _, c := range []struct {
		language, code string
		more           fields
		want, says     string
	}{
		{"python", "print(input()[::-1])", fields{"stdin": "cba", "unknown": []int{1}}, "Success null Finished:0", "abc\n"},
		{"python", "", nil, "Success null Finished:0", ""},
		{"python", "raise SystemExit(3)", nil, "Failed null Finished:3", ""},
		{"python", "a = b'x' * (600 << 20)", fields{"memory_limit_MB": 64}, "Failed null Finished:137", ""},
		{"bash", "sleep 1000", fields{"run_timeout": 0.2}, "Failed null TimeLimitExceeded:null", ""},
		{"bash", "kill -SEGV $$", nil, "Failed null Finished:139", ""},
		{"pytest", "def test_it():\n    assert 1 == 2", nil, "Failed null Finished:1", "1 failed"},
		{"nodejs", "console.log(6 * 7)", nil, "Success null Finished:0", "42\n"},
		{"python", "import main; print(main.n)", fields{"files": fields{"main.py": "biA9IDc="}}, "Success null Finished:0", "7\n"},
		{"pytest", "import main\ndef test_it(): assert main.n == 7", fields{"files": fields{"main.py": "biA9IDc="}}, "Success null Finished:0", "1 passed"},
		{"go_test", "package main\nimport \"testing\"\nfunc TestIt(t *testing.T) { t.Error(6 * 7) }", nil, "Failed null Finished:1", "42"},
		{"typescript", "import {n} from './n'; const s: string = n; console.log(s)", fields{"files": fields{"n.ts": "ZXhwb3J0IGNvbnN0IG4gPSA3"}}, "Success Finished:0 Finished:0", "7\n"},
		{"typescript", "let = = 1", nil, "Failed Finished:1 null", "main.ts(1,"},
		{"rust", "fn main() { let async = std::env::args().count() as u8; print!(\"{}\", async + 255) }", nil, "Failed Finished:0 Finished:101", ""},
		{"cpp", "extern \"C\" int puts(const char*);\nint main() { puts(\"hi\"); }", nil, "Success Finished:0 Finished:0", "hi\n"},
		{"java", "class Main { public static void main(String[] a) { System.out.print(org.javatuples.Pair.with(6, 7)); assert false; } }", nil, "Failed Finished:0 Finished:1", "[6, 7]"},
		{"java", "public class Solution {}", nil, "Failed Finished:1 null", "Solution.java"},
		{"junit", "import org.junit.jupiter.api.*;\npublic class SumTest { @Test void sums() { Assertions.assertEquals(1, 2); } }", nil, "Failed Finished:0 Finished:1", "1 tests failed"},
		{"cpp", "int main() { nonsense }", nil, "Failed Finished:1 null", "nonsense"},
	} {
		// As verl sends it, with no header.
		request := fields{
			"language": c.language, "code": c.code, "compile_timeout": 120, "run_timeout": 120,
			"memory_limit_MB": -1, "stdin": nil, "files": fields{}, "fetch_files": []string{},
		}
		maps.Copy(request, c.more)
		response := read[fusion.RunCodeResponse](t, client.withSecret("").send(t, "POST /"+client.token+"/run_code", asJSON(t, request)), http.StatusOK)
		equal(t, c.code, response.Status+" "+outline(response.CompileResult)+" "+outline(response.RunResult), c.want)
		if response.RunResult != nil {
			contains(t, response.RunResult.Stdout, c.says)
		} else if response.CompileResult != nil {
			contains(t, response.CompileResult.Stderr, c.says)
		}
	}

	run := func(language, code string) fusion.RunCodeResponse {
		return read[fusion.RunCodeResponse](t, client.send(t, "POST /run_code", asJSON(t, fields{
			"language": language, "code": code, "compile_timeout": 120, "run_timeout": 120,
		})), http.StatusOK)
	}
	long := run("bash", "printf %1290000s")
	equal(t, "a long answer", fmt.Sprint(long.Status, len(long.RunResult.Stdout), long.Message), fmt.Sprint("Success", 1290000, ""))

	// This needs C++17 without extensions, OpenSSL, and a function that may end with no value.
	const contest = `#include <bits/stdc++.h>
		#include <openssl/sha.h>
		int concept, linux;
		int show() { std::cout << +*SHA256(nullptr, 0, nullptr); }
		int main() { show(); }`
	for _, shared := range []bool{false, true} {
		response := run("cpp", contest)
		equal(t, "a contest's program", outline(response.RunResult), "Finished:0")
		equal(t, "its build was shared", response.CompileResult.ExecutionTime == 0, shared)
	}

	files := read[fusion.RunCodeResponse](t, client.send(t, "POST /run_code", asJSON(t, fields{
		"language": "bash", "code": "cp d/in 'a[1]'; cp d/in a1; LC_ALL=C ls >list; : >empty", "run_timeout": 120,
		"files": fields{"d/in": "aGk=", "skipped": nil}, "fetch_files": []string{"a[1]", "./list", "empty", "missing", "*", "../x", "/etc/passwd"},
	})), http.StatusOK).Files
	equal(t, "files", fmt.Sprintf("%q", files), `map["./list":"a1\na[1]\nd\nlist\nmain.sh\n" "a[1]":"hi" "empty":""]`)
}

func TestAnEndlessProgramDoesNotSinkTheOthers(t *testing.T) {
	t.Parallel()
	testenv.Image(t, "bash")
	client := startGateway(t, gateway.Config{})
	client.Worker(t, worker.Config{Runtimes: []runtimes.Runtime{testenv.Engine(t).Runtime(runtimes.Docker)}, Slots: 2, Grace: 1})
	send := func(code, stdin string) <-chan answer {
		return client.sendAsync(t, "POST /run_code", asJSON(t, map[string]any{
			"language": "bash", "code": code, "stdin": stdin, "compile_timeout": 1000, "run_timeout": 1000,
		}))
	}
	for range 50 {
		send("sleep 1000", "")
	}
	testenv.Eventually(t, "the endless program runs", func() bool {
		backlog, err := client.Broker.Backlog(t.Context(), jobs.DefaultQueue)
		return err == nil && backlog.Taken > 0
	})
	// Bodies of this size wait on disk.
	const size = 20_000
	var answers []<-chan answer
	for i := range 4 {
		answers = append(answers, send("wc -c", strings.Repeat("a", size+i)))
	}
	for i, answered := range answers {
		equal(t, "stdout", read[fusion.RunCodeResponse](t, <-answered, http.StatusOK).RunResult.Stdout, fmt.Sprintln(size+i))
	}
}
