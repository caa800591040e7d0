package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
)

type verifyCommand struct {
	JSON     bool                `help:"Print the report as JSON."`
	Image    string              `placeholder:"REF" help:"The image to probe in; by default a language's that is already there."`
	Offered  app.OfferSettings   `embed:"" group:"Runtimes"`
	Backends app.BackendSettings `embed:"" group:"Runtimes"`
}

func (*verifyCommand) Help() string {
	return `It tests the isolation and each limit from inside real sandboxes, and exits with 1 if one does not hold. It needs neither NATS nor Postgres. The probes touch only what it made itself, and each has a bound.

Examples:

	sandpit verify
	sandpit verify --runtime docker --json
	sandpit verify --runtime native --unsafe-native`
}

func (c *verifyCommand) Run(ctx context.Context, p *app.Process) error {
	report, err := app.Verify(ctx, p, c.Backends, c.Offered, c.Image)
	if err != nil {
		return err
	}
	if c.JSON {
		err = p.PrintJSON(report)
	} else {
		err = printVerifyReport(p, report)
	}
	if err == nil && !report.Passed {
		return terminal.ErrReported
	}
	return err
}

func printVerifyReport(p *app.Process, r app.VerifyReport) error {
	var rows [][]string
	var mends []string
	failed := map[string][]string{}
	passed := 0
	for _, result := range r.Results {
		verdict := "FAIL"
		if result.Passed {
			verdict = "pass"
			passed++
		} else if failed[result.Mend] = append(failed[result.Mend], result.Probe); len(failed[result.Mend]) == 1 {
			mends = append(mends, result.Mend)
		}
		rows = append(rows, []string{result.Probe, verdict, result.Claim, result.Seen})
	}
	if err := p.PrintTable([]string{"PROBE", "RESULT", "CLAIM", "SEEN"}, rows); err != nil {
		return err
	}
	lines := []string{""}
	for _, mend := range mends {
		lines = append(lines, fmt.Sprintf("To mend %s: %s", strings.Join(failed[mend], ", "), mend))
	}
	name := r.Runtime
	if r.Monitor != "" {
		name += " (" + r.Monitor + ")"
	}
	lines = append(lines, fmt.Sprintf("%s: %d of %d probes passed.", name, passed, len(r.Results)))
	if r.Caveat != "" {
		lines = append(lines, "Note: "+r.Caveat)
	}
	return p.Println(strings.Join(lines, "\n"))
}
