package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/verify"
)

type verifyCommand struct {
	JSON     bool            `help:"Print the report as JSON."`
	Image    string          `placeholder:"REF" help:"The image to probe in; by default a language's that is already there."`
	Offered  offerSettings   `embed:"" group:"Runtimes"`
	Backends backendSettings `embed:"" group:"Runtimes"`
}

func (*verifyCommand) Help() string {
	return `It tries each wall and limit from inside real sandboxes, and exits with 1 if one gives way. It needs neither NATS nor Postgres. The probes touch only what it made itself, and each has a bound.

Examples:

	sandpit verify
	sandpit verify --runtime docker --json
	sandpit verify --runtime native --unsafe-native`
}

// verifyReport is what --json prints.
type verifyReport struct {
	verify.Report
	Monitor string `json:"monitor,omitempty"`
	// Caveat is what holds even if every probe passed.
	Caveat string `json:"caveat,omitempty"`
}

func (c *verifyCommand) Run(ctx context.Context, console *console) error {
	backends, err := c.Backends.openScratch("verify", console)
	if err != nil {
		return err
	}
	defer backends.Close()
	report, err := c.probe(ctx, console, backends)
	if err != nil {
		return err
	}
	if c.JSON {
		err = console.printJSON(report)
	} else {
		err = report.print(console)
	}
	if err == nil && !report.Passed {
		return errReported
	}
	return err
}

func (c *verifyCommand) probe(ctx context.Context, console *console, backends *backends) (report verifyReport, err error) {
	config := verify.Config{Image: c.Image, GuestPath: backends.guestPath, Mounts: backends.config.Offer().Mounts}
	if config.Runtime, err = c.Offered.one(ctx, backends); err != nil {
		return report, err
	}
	if config.Runtime.Name() != runtimes.Native {
		if config.Image == "" {
			if config.Image, err = probeImage(ctx, backends, nil); err != nil {
				return report, err
			}
		}
		defer removeLeftovers(ctx, console, backends)
	}
	if config.Runtime.Name() == runtimes.MicroVM {
		description, err := backends.vms.Describe(ctx)
		if err != nil {
			return report, err
		}
		report.Monitor, report.Caveat = description.Monitor, description.Caveat
	}
	report.Report, err = verify.Full(ctx, config)
	return report, err
}

func (r verifyReport) print(console *console) error {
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
	if err := console.printTable([]string{"PROBE", "RESULT", "CLAIM", "SEEN"}, rows); err != nil {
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
	return console.println(strings.Join(lines, "\n"))
}
