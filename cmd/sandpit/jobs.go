package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/search"
	"github.com/sandpit-run/sandpit/store"
)

type jobsCommand struct {
	queueFlag
	Status   app.List           `short:"s" placeholder:"STATUSES" help:"Only jobs with one of these."`
	Language string             `short:"l" placeholder:"NAME" help:"Only jobs in this language."`
	Label    labels             `placeholder:"NAME=VALUE" help:"Only jobs with all these labels."`
	ID       string             `placeholder:"ID" help:"Only jobs with this id."`
	Sandbox  string             `placeholder:"ID" help:"Only the commands of this live sandbox."`
	Token    string             `name:"token-name" placeholder:"NAME" help:"Only jobs that were sent with a token of this name."`
	Since    moment             `placeholder:"TIME" help:"Only jobs submitted since: an age such as 90m or 7d, a date, or an RFC 3339 time."`
	Until    moment             `placeholder:"TIME" help:"Only jobs submitted before."`
	Limit    int                `short:"n" min:"1" max:"1000000" default:"50" help:"The most jobs to list."`
	JSON     bool               `name:"json" help:"Print a JSON array."`
	Client   app.ClientSettings `embed:"" group:"Servers"`
}

func (*jobsCommand) Help() string {
	return `The newest come first. It reads the database, where a job has a row from its start, cancel or expiry on; status counts the jobs that still wait.

Examples:

	sandpit jobs
	sandpit jobs --status failed,timeout --language python --since 2h
	sandpit jobs --sandbox dev
	sandpit jobs --label batch=nightly --limit 10000 --json`
}

func (c *jobsCommand) filter() (store.Filter, error) {
	filter := store.Filter{
		Language: search.Language(c.Language), ID: c.ID, Sandbox: c.Sandbox, Token: c.Token, Labels: c.Label,
		Since: time.Time(c.Since), Until: time.Time(c.Until),
	}
	if c.Queue != "" {
		filter.Queues = []string{string(c.Queue)}
	}
	var err error
	if filter.Statuses, err = search.Statuses(c.Status); err != nil {
		return filter, fmt.Errorf("--status: %w", err)
	}
	return filter, nil
}

func (c *jobsCommand) Run(ctx context.Context, p *app.Process) error {
	filter, err := c.filter()
	if err != nil {
		return err
	}
	ctx, servers, err := c.Client.Connect(ctx, p, app.Needs{Database: true})
	if err != nil {
		return err
	}
	// One more than the limit shows whether there are more.
	entries, err := servers.History(ctx, filter, c.Limit+1)
	if err != nil {
		return err
	}
	if len(entries) > c.Limit {
		entries = entries[:c.Limit]
		defer p.Note("there are more than these %d; --limit lists them", c.Limit)
	}
	if c.JSON {
		return p.PrintJSON(entries)
	}
	rows := make([][]string, len(entries))
	for i, entry := range entries {
		rows[i] = historyRow(entry)
	}
	return p.PrintTable([]string{"SUBMITTED", "QUEUE", "ID", "STATUS", "LANGUAGE", "RUNTIME", "EXIT", "RUN MS", "LABELS", "MESSAGE"}, rows)
}

func historyRow(entry store.Entry) []string {
	exit, run := "-", "-"
	if entry.ExitCode != nil {
		exit = strconv.Itoa(*entry.ExitCode)
	}
	if entry.RunMS != nil && entry.StartedAt != nil {
		run = fmt.Sprintf("%.0f", *entry.RunMS)
	}
	message := entry.Message
	if entry.Tests != nil && entry.TestsPassed != nil {
		message = strings.TrimSpace(fmt.Sprintf("%d of %d tests passed. %s", *entry.TestsPassed, *entry.Tests, message))
	}
	return []string{
		entry.SubmittedAt.Local().Format(time.DateTime), entry.Queue, entry.ID, string(entry.Status),
		cell(entry.Language, 16), cell(entry.Runtime, 16), exit, run, labelsCell(entry.Labels), cell(message, 120),
	}
}

func labelsCell(labels map[string]string) string {
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(labels)) {
		pairs = append(pairs, name+"="+labels[name])
	}
	return cell(strings.Join(pairs, ","), 60)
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
