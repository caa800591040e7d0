package jobs_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
)

func TestAStepAlwaysSaysWhetherItWasCached(t *testing.T) {
	if text, err := json.Marshal(jobs.StepResult{}); err != nil || !strings.Contains(string(text), `"cached":false`) {
		t.Errorf("got %s, %v", text, err)
	}
}
