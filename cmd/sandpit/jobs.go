package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/search"
	"github.com/sandpit-run/sandpit/store"
)

type jobsCommand struct {
	queueFlag
	Status   list           `short:"s" placeholder:"STATUSES" help:"Only jobs with one of these."`
	Language string         `short:"l" placeholder:"NAME" help:"Only jobs in this language."`
	Label    labels         `placeholder:"NAME=VALUE" help:"Only jobs with all these labels."`
	ID       string         `placeholder:"ID" help:"Only jobs with this id."`
	Since    moment         `placeholder:"TIME" help:"Only jobs submitted since: an age such as 90m or 7d, a date, or an RFC 3339 time."`
	Until    moment         `placeholder:"TIME" help:"Only jobs submitted before."`
	Limit    int            `short:"n" min:"1" max:"1000000" default:"50" help:"The most jobs to list."`
	JSON     bool           `name:"json" help:"Print a JSON array."`
	Client   clientSettings `embed:"" group:"Servers"`
}

func (*jobsCommand) Help() string {
	return `The newest come first. It reads the database, where a job has a row from its start, cancel or expiry on; status counts the jobs that still wait.

Examples:

	sandpit jobs
	sandpit jobs --status failed,timeout --language python --since 2h
	sandpit jobs --label batch=nightly --limit 10000 --json`
}

func (c *jobsCommand) filter() (store.Filter, error) {
	filter := store.Filter{Language: search.Language(c.Language), ID: c.ID, Labels: c.Label, Since: time.Time(c.Since), Until: time.Time(c.Until)}
	if c.Queue != "" {
		filter.Queues = []string{string(c.Queue)}
	}
	var err error
	if filter.Statuses, err = search.Statuses(c.Status); err != nil {
		return filter, fmt.Errorf("--status: %w", err)
	}
	return filter, nil
}

func (c *jobsCommand) Run(ctx context.Context, console *console) error {
	filter, err := c.filter()
	if err != nil {
		return err
	}
	ctx, servers, err := c.Client.open(ctx, console, needs{database: true})
	if err != nil {
		return err
	}
	defer servers.Close()
	entries := []store.Entry{}
	// One more than the limit shows whether there are more.
	for len(entries) <= c.Limit {
		filter.Limit = min(c.Limit+1-len(entries), store.MaxPageSize)
		page, err := servers.store.History(ctx, filter)
		if err != nil {
			return schemaHint(err)
		}
		if entries = append(entries, page...); len(page) < filter.Limit {
			break
		}
		filter.After = &page[len(page)-1]
	}
	if len(entries) > c.Limit {
		entries = entries[:c.Limit]
		defer console.note("there are more than these %d; --limit lists them", c.Limit)
	}
	if c.JSON {
		return console.printJSON(entries)
	}
	rows := make([][]string, len(entries))
	for i, entry := range entries {
		rows[i] = historyRow(entry)
	}
	return console.printTable([]string{"SUBMITTED", "QUEUE", "ID", "STATUS", "LANGUAGE", "RUNTIME", "EXIT", "RUN MS", "LABELS", "MESSAGE"}, rows)
}

// schemaHint adds the next step to the error of a database that has no tables yet.
func schemaHint(err error) error {
	const undefinedTable = "SQLSTATE 42P01"
	if strings.Contains(err.Error(), undefinedTable) {
		return fmt.Errorf("%w; run `sandpit migrate`, or check SANDPIT_DATABASE_URL", err)
	}
	return err
}

func historyRow(entry store.Entry) []string {
	exit, run := "-", "-"
	if entry.ExitCode != nil {
		exit = strconv.Itoa(*entry.ExitCode)
	}
	if entry.RunMS != nil && entry.StartedAt != nil {
		run = fmt.Sprintf("%.0f", *entry.RunMS)
	}
	var labels []string
	for _, name := range slices.Sorted(maps.Keys(entry.Labels)) {
		labels = append(labels, name+"="+entry.Labels[name])
	}
	return []string{
		entry.SubmittedAt.Local().Format(time.DateTime), entry.Queue, entry.ID, string(entry.Status),
		cell(entry.Language, 16), cell(entry.Runtime, 16), exit, run, cell(strings.Join(labels, ","), 60), cell(entry.Message, 120),
	}
}

// cell cuts text to a width. An empty one becomes a dash, so that awk still counts the columns.
func cell(text string, width int) string {
	if characters := []rune(text); len(characters) > width {
		return string(characters[:width-1]) + "…"
	}
	if text == "" {
		return "-"
	}
	return text
}

type moment time.Time

// UnmarshalText reads an age or a time. One with no zone is local.
func (m *moment) UnmarshalText(text []byte) error {
	parsed, err := search.Moment(string(text), time.Local)
	*m = moment(parsed)
	return err
}
