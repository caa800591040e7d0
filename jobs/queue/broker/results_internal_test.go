package broker

import (
	"bytes"
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
)

func TestLongBinaryOutputIsLeftOutOfAMessage(t *testing.T) {
	exact := bytes.Repeat([]byte{0xff}, 1<<20)
	output := jobs.Output{Stdout: "\ufffd", StdoutBase64: exact, Stderr: "\ufffd", StderrBase64: exact}
	result := jobs.Result{Output: output, Steps: []jobs.StepResult{{Output: output}}}
	dropContent(&result)
	if data, err := encode(result); err != nil || len(data) > 4096 {
		t.Errorf("%d bytes are left: %v", len(data), err)
	}
}
