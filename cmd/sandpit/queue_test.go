package main

import (
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/testenv"
)

func TestQueuesAndTheirTokensFromTheCommandLine(t *testing.T) {
	t.Setenv("SANDPIT_NATS_URL", testenv.NATS(t))
	t.Setenv("SANDPIT_DATABASE_URL", testenv.Postgres(t))
	for _, step := range []struct {
		line string
		code int
		says string
	}{
		{"token create early --queue acme --expires 2100-01-02T03:04:05Z", 0, "until `sandpit queue create acme` makes it"},
		{"token list", 0, " 2100-01-02T03:04:05Z"},
		{"token create --expires 2001-01-01", 2, "--expires: must be in the future"},
		{"token create --expires 0s", 2, "--expires: must be in the future"},
		{"token create --expires 30", 2, "--expires: must be a time such as"},
		{"queue create a.b", 1, "queue: must be 1 to 64"},
		{"queue create acme --max-running 0", 2, "--max-running: must be at least 1"},
		{"queue create acme --max-sandboxes 10001", 1, "max_sandboxes: must be from 1 to 10000"},
		{"queue create acme --egress-allow https://a.example/x", 1, `write only the host, as in "a.example"`},
		{"queue create acme --egress-allow=,", 2, "needs hosts, or none"},
		{"queue create acme --egress-allow none --egress-allow a.example", 2, "either hosts or none"},
		{"queue set acme --weight 2", 1, "no such queue"},
		{"queue create acme --max-running 2 --cpu-s-per-day 60 --egress-allow none", 0, "no running worker serves the queue acme"},
		{"queue create acme", 1, "exists already"},
		{"queue list", 0, "acme 0 - 0/2 0 0/60 0 none"},
		{"queue set acme", 1, "nothing to change"},
		{"queue set acme --clear speed", 1, `"speed" is not one of cpu-s-per-day`},
		{"queue set acme --weight 2 --clear weight", 1, "weight is given twice"},
		{"queue set acme --weight 3 --storage-mb 9 --egress-allow a.example,*.b.example --clear cpu-s-per-day", 0, "acme 0 3 0/2 0 0 0/9 a.example,*.b.example"},
		{"queue set acme --clear egress-allow --json", 0, `"weight":3,"egress_allow":null,"max_running":2,`},
		{"queue create beta", 0, "beta 0 - 0 0 0 0 -"},
		{"submit -q acme -c 1", 0, ""},
		{"queue remove acme", 1, "waiting jobs: 1,"},
		{"queue remove acme --yes", 0, "removed acme"},
		{"queue remove acme --yes", 1, "no such queue"},
		{"queue list --json", 0, `[{"queue":"beta",`},
	} {
		code, stdout, stderr := call(t, step.line)
		if code != step.code || !strings.Contains(strings.Join(strings.Fields(stdout+stderr), " "), step.says) {
			t.Fatalf("%s: exit code %d, stdout %q, stderr %q; want %d and %q", step.line, code, stdout, stderr, step.code, step.says)
		}
	}
	if code, _, stderr := call(t, "token create --queue beta --expires 30d"); code != 0 || stderr != "" {
		t.Errorf("a token for a queue that exists: exit code %d, stderr %q", code, stderr)
	}
}
