package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/worker/queues/admin"
)

type queueCommand struct {
	Servers app.ClientSettings `embed:"" group:"Servers"`
	Create  queueCreateCommand `cmd:"" help:"Make a queue, with its quotas."`
	Set     queueSetCommand    `cmd:"" help:"Change a queue's weight, allowlist or quotas."`
	List    queueListCommand   `cmd:"" aliases:"ls" help:"Show the queues, with their quotas and use."`
	Remove  queueRemoveCommand `cmd:"" aliases:"rm" help:"Remove a queue, with all that it holds."`
}

func (*queueCommand) Help() string {
	return `A queue is a tenant: it has jobs, sandboxes, templates, secrets and quotas of its own. Running workers follow every change within seconds.

Examples:

	sandpit queue create acme --max-running 8
	sandpit queue set acme --cpu-s-per-day 36000
	sandpit queue list
	sandpit queue remove acme`
}

func (c *queueCommand) connect(ctx context.Context, p *app.Process) (context.Context, *admin.Admin, error) {
	ctx, servers, err := c.Servers.Connect(ctx, p, app.NeedsBoth)
	if err != nil {
		return nil, nil, err
	}
	return ctx, servers.Admin(), nil
}

// queueSettingFlags are what create and set both take. A zero was not given, as the parser refuses one that is.
type queueSettingFlags struct {
	Name         string    `arg:"" help:"The queue's name: 1 to 64 of A-Z a-z 0-9 _ -."`
	Weight       int       `min:"1" placeholder:"N" help:"Its share of a worker's turns while other queues have jobs waiting too; by default the worker's own for it."`
	EgressAllow  allowFlag `placeholder:"HOSTS" help:"The hosts that its jobs may ask for, or none. It takes the place of each worker's own list, which is the default."`
	MaxRunning   int       `min:"1" placeholder:"N" help:"The most jobs that run at once, on all workers together. More wait."`
	MaxSandboxes int       `min:"1" placeholder:"N" help:"The same for live sandboxes."`
	CPUSPerDay   int64     `name:"cpu-s-per-day" min:"1" placeholder:"SECONDS" help:"The CPU time that it may use in a day of UTC. Beyond it, work is refused."`
	StorageMB    int64     `name:"storage-mb" min:"1" placeholder:"MB" help:"The most that it may keep stored."`
	ReserveMB    int64     `name:"reserve-mb" min:"1" placeholder:"MB" help:"What NATS sets aside for its waiting jobs, results and output; 44 for a new queue. Waiting jobs get 38% of it."`
	JSON         bool      `name:"json" help:"Print the queue as JSON."`
}

// allowFlag is nil unless it was given.
type allowFlag []string

// UnmarshalText adds hosts. It refuses an empty value, as a variable that came out empty must not leave a queue's network open.
func (a *allowFlag) UnmarshalText(text []byte) error {
	var entries app.List
	if err := entries.UnmarshalText(text); err != nil || len(entries) == 0 {
		return errors.New("needs hosts, or none")
	}
	if *a = append(*a, entries...); len(*a) > 1 && slices.Contains(*a, "none") {
		return errors.New("takes either hosts or none")
	}
	return nil
}

func (f queueSettingFlags) change() admin.Change {
	change := admin.Change{
		Weight: given(f.Weight), MaxRunning: given(f.MaxRunning), MaxSandboxes: given(f.MaxSandboxes),
		CPUSPerDay: given(f.CPUSPerDay), StorageMB: given(f.StorageMB), ReserveMB: given(f.ReserveMB),
	}
	if f.EgressAllow != nil {
		change.EgressAllow = admin.To(slices.DeleteFunc([]string(f.EgressAllow), func(entry string) bool { return entry == "none" }))
	}
	return change
}

func given[N int | int64](number N) admin.Setting[N] {
	if number == 0 {
		return admin.Setting[N]{}
	}
	return admin.To(number)
}

// apply finds mistakes before any server is started, makes the change, and prints the queue.
func (f queueSettingFlags) apply(ctx context.Context, p *app.Process, parent *queueCommand, change admin.Change,
	how func(*admin.Admin, context.Context, string, admin.Change) (admin.Queue, error),
) error {
	if err := errors.Join(jobs.CheckQueue(f.Name), change.Check()); err != nil {
		return err
	}
	ctx, queues, err := parent.connect(ctx, p)
	if err != nil {
		return err
	}
	queue, err := how(queues, ctx, f.Name, change)
	if err != nil {
		return err
	}
	if queue.Workers == 0 {
		p.Note("no running worker serves the queue %s; its jobs wait for one whose SANDPIT_QUEUES names it, or has a pattern such as *", f.Name)
	}
	if f.JSON {
		defer warnOfQueues(p, queue)
		return p.PrintJSON(queue)
	}
	return printQueues(p, queue)
}

type queueCreateCommand struct{ queueSettingFlags }

func (*queueCreateCommand) Help() string {
	return `Workers whose SANDPIT_QUEUES matches the name serve it within seconds. It has no quota but those that are given.

Examples:

	sandpit queue create acme
	sandpit queue create trial --max-running 2 --max-sandboxes 1 --cpu-s-per-day 600 --storage-mb 500 --egress-allow none`
}

func (c *queueCreateCommand) Run(ctx context.Context, p *app.Process, parent *queueCommand) error {
	return c.apply(ctx, p, parent, c.change(), (*admin.Admin).Create)
}

type queueSetCommand struct {
	queueSettingFlags
	Clear app.List `placeholder:"FLAGS" help:"Settings to take away: weight, egress-allow, max-running, max-sandboxes, cpu-s-per-day or storage-mb."`
}

func (*queueSetCommand) Help() string {
	return `Only what is given changes.

Examples:

	sandpit queue set acme --weight 3 --egress-allow api.example.com,example.org
	sandpit queue set acme --max-running 16 --clear cpu-s-per-day,storage-mb`
}

func (c *queueSetCommand) Run(ctx context.Context, p *app.Process, parent *queueCommand) error {
	change := c.change()
	clearable := map[string]*bool{
		"weight": &change.Weight.Given, "egress-allow": &change.EgressAllow.Given, "max-running": &change.MaxRunning.Given,
		"max-sandboxes": &change.MaxSandboxes.Given, "cpu-s-per-day": &change.CPUSPerDay.Given, "storage-mb": &change.StorageMB.Given,
	}
	for _, name := range c.Clear {
		isGiven, known := clearable[strings.ReplaceAll(name, "_", "-")]
		switch {
		case !known:
			return fmt.Errorf("--clear: %.64q is not one of %s", name, strings.Join(slices.Sorted(maps.Keys(clearable)), ", "))
		case *isGiven:
			return fmt.Errorf("--clear: %s is given twice", name)
		}
		*isGiven = true
	}
	if change == (admin.Change{}) {
		return errors.New("there is nothing to change: give a setting, or --clear")
	}
	return c.apply(ctx, p, parent, change, (*admin.Admin).Set)
}

type queueListCommand struct {
	JSON bool `name:"json" help:"Print a JSON array."`
}

func (*queueListCommand) Help() string {
	return `A quota is shown as use/limit. sandpit status shows the backlogs.

Examples:

	sandpit queue list
	sandpit queue list --json`
}

func (c *queueListCommand) Run(ctx context.Context, p *app.Process, parent *queueCommand) error {
	ctx, queues, err := parent.connect(ctx, p)
	if err != nil {
		return err
	}
	listed, err := queues.List(ctx, func(string) bool { return true })
	if err != nil {
		return err
	}
	if c.JSON {
		return p.PrintJSON(listed)
	}
	return printQueues(p, listed...)
}

func printQueues(p *app.Process, queues ...admin.Queue) error {
	defer warnOfQueues(p, queues...)
	rows := make([][]string, len(queues))
	for i, q := range queues {
		weight, allow := "-", "-"
		if q.Weight != nil {
			weight = fmt.Sprint(*q.Weight)
		}
		if q.EgressAllow != nil {
			allow = cell(cmp.Or(strings.Join(q.EgressAllow, ","), "none"), 60)
		}
		rows[i] = []string{
			q.Queue, fmt.Sprint(q.Workers), weight, useCell(float64(q.Use.Running), q.MaxRunning), useCell(float64(q.Use.Sandboxes), q.MaxSandboxes),
			useCell(q.Use.CPUSToday, q.CPUSPerDay), useCell(float64(q.Use.StoredBytes)/(1<<20), q.StorageMB), allow,
		}
	}
	return p.PrintTable([]string{"QUEUE", "WORKERS", "WEIGHT", "RUNNING", "SANDBOXES", "CPU S TODAY", "STORED MB", "EGRESS"}, rows)
}

func useCell[N int | int64](use float64, limit *N) string {
	if limit == nil {
		return fmt.Sprintf("%.0f", use)
	}
	return fmt.Sprintf("%.0f/%d", use, *limit)
}

func warnOfQueues(p *app.Process, queues ...admin.Queue) {
	for _, queue := range queues {
		for _, warning := range queue.Warnings {
			p.Note("%s", warning)
		}
	}
}

type queueRemoveCommand struct {
	Name string `arg:"" help:"The queue's name."`
	Yes  bool   `short:"y" help:"Do not ask. Without a terminal, nothing is removed unless this is given."`
}

func (*queueRemoveCommand) Help() string {
	return `It says what the queue holds, and asks. Then its jobs and sandboxes are ended, its tokens lose it, and all of it is deleted but its rows in queue_usage. If that is cut short, run it again.

Examples:

	sandpit queue remove trial
	sandpit queue remove trial --yes`
}

func (c *queueRemoveCommand) Run(ctx context.Context, p *app.Process, parent *queueCommand) error {
	if err := jobs.CheckQueue(c.Name); err != nil {
		return err
	}
	ctx, queues, err := parent.connect(ctx, p)
	if err != nil {
		return err
	}
	if _, err := queues.Remove(ctx, c.Name, func(held admin.Holdings) error { return c.confirm(ctx, p, held) }); err != nil {
		return err
	}
	return p.Println("removed " + c.Name)
}

func (c *queueRemoveCommand) confirm(ctx context.Context, p *app.Process, held admin.Holdings) error {
	p.Note("the queue %s holds %s", c.Name, held)
	if c.Yes {
		return nil
	}
	if !terminal.Is(p.Stdin) {
		return errors.New("nothing was removed, as there is no terminal to ask at; --yes removes it all for good")
	}
	fmt.Fprint(p.Stderr, "Remove it all for good? [y/N] ")
	answer, err := terminal.Interruptible(ctx, func() (string, error) { return bufio.NewReader(p.Stdin).ReadString('\n') })
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if !slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(answer))) {
		return errors.New("nothing was removed")
	}
	return nil
}
