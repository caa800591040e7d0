package fusion

import (
	"cmp"
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
)

// FuzzRequest holds that a refusal blames the request, and that a job has the code and the input that encoding/json finds.
func FuzzRequest(f *testing.F) {
	f.Add(`{"language":"python","code":"print('a string that is long enough to be set aside')","stdin":"a","run_timeout":1e9,"memory_limit_MB":-1}`)
	f.Add(`{"code":"","files":{"./a":"AA==","b":null},"fetch_files":["/workspace/[c]","../d"]}`)
	f.Fuzz(func(t *testing.T, body string) {
		job, options, err := readRequest(strings.NewReader(body))
		if err != nil {
			if _, invalid := errors.AsType[*jobs.InvalidError](err); !invalid || len(err.Error()) > 4096 {
				t.Fatalf("unfit error %q", err)
			}
			return
		}
		var want RunCodeRequest
		err = json.Unmarshal([]byte(strings.TrimPrefix(body, "\ufeff")), &want)
		if err != nil || job.Code != cmp.Or(*want.Code, "\n") || job.Stdin != want.Stdin || options.timeout <= 0 || len(job.Artifacts) != len(options.fetchFiles) {
			t.Fatalf("got %+v with %+v; want %+v, %v", job, options, want, err)
		}
	})
}
