package gateway_test

import (
	"fmt"
	"maps"
	"net/http"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/fusion"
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
		{"cpp", "extern \"C\" int puts(const char*);\nint main() { puts(\"hi\"); }", nil, "Success Finished:0 Finished:0", "hi\n"},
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

	files := read[fusion.RunCodeResponse](t, client.send(t, "POST /run_code", asJSON(t, fields{
		"language": "bash", "code": "cp d/in 'a[1]'; cp d/in a1; LC_ALL=C ls >list; : >empty", "run_timeout": 120,
		"files": fields{"d/in": "aGk=", "skipped": nil}, "fetch_files": []string{"a[1]", "./list", "empty", "missing", "*", "../x", "/etc/passwd"},
	})), http.StatusOK).Files
	equal(t, "files", fmt.Sprintf("%q", files), `map["./list":"a1\na[1]\nd\nlist\nmain.sh\n" "a[1]":"hi" "empty":""]`)
}
