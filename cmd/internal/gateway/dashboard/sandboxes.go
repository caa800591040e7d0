package dashboard

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/search"
	"github.com/sandpit-run/sandpit/cmd/internal/gateway/web"
	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/store"
)

func sandboxPath(queue, id string) string {
	return "/sandboxes/" + url.PathEscape(queue) + "/" + url.PathEscape(id)
}

type sandboxesPage struct {
	searchForm
	Total     store.SandboxCounts
	Sandboxes []store.Sandbox
}

// States returns the choices of the form.
func (p sandboxesPage) States() []string { return p.choices("state", store.SandboxStates) }

func (d *dashboard) sandboxes(r *pageRequest) error {
	query, err := url.ParseQuery(r.request.URL.RawQuery)
	page := sandboxesPage{searchForm: searchForm{Query: query}}
	var filter store.SandboxSearch
	if err == nil {
		filter, err = search.ParseSandboxes(query)
	}
	if err != nil {
		page.Problem = err.Error()
		return r.render(http.StatusBadRequest, "sandboxes", "Sandboxes", page)
	}
	counts, err := d.store.SandboxCounts(r.ctx)
	if err != nil {
		return err
	}
	for _, queue := range counts {
		total := &page.Total
		total.Queued, total.Running, total.Paused = total.Queued+queue.Queued, total.Running+queue.Running, total.Paused+queue.Paused
		total.Lost, total.QueuedAgeS = total.Lost+queue.Lost, max(total.QueuedAgeS, queue.QueuedAgeS)
	}
	size, cursor := filter.Limit, ""
	filter.Limit++
	if page.Sandboxes, err = d.store.SearchSandboxes(r.ctx, filter); err != nil {
		return err
	}
	if len(page.Sandboxes) > size {
		last := page.Sandboxes[size-1]
		page.Sandboxes, cursor = page.Sandboxes[:size], search.Cursor(store.Position{At: last.CreatedAt, Queue: last.Queue, ID: last.ID})
	}
	page.link("/sandboxes", cursor)
	return r.render(http.StatusOK, "sandboxes", "Sandboxes", page)
}

type sandboxPage struct {
	searchForm
	store.Sandbox
	Gauges    []gauge
	Snapshots []jobs.Snapshot
	Commands  []commandView
	// FromJob is set if the sandbox started from a job's workspace, and not from a snapshot.
	FromJob bool
}

type commandView struct {
	store.Entry
	Text, Context string
}

func (d *dashboard) sandbox(r *pageRequest) (err error) {
	const maxSnapshots = 50
	queue, id := r.request.PathValue("queue"), r.request.PathValue("id")
	page := sandboxPage{searchForm: searchForm{Query: r.request.URL.Query()}}
	after, err := search.ReadCursor(page.Query.Get("cursor"))
	if err != nil {
		return err
	}
	page.Sandbox, err = d.store.Sandbox(r.ctx, queue, id)
	if errors.Is(err, store.ErrNotFound) {
		return web.Refuse(http.StatusNotFound, "", "The queue %.64q has no sandbox %.128q, or it has passed its retention.", queue, id)
	}
	if err != nil {
		return err
	}
	if page.Snapshots, err = d.store.Snapshots(r.ctx, queue, id, maxSnapshots); err != nil {
		return err
	}
	commands, err := d.store.Commands(r.ctx, queue, id, after, store.DefaultPageSize+1)
	if err != nil {
		return err
	}
	var cursor string
	if len(commands) > store.DefaultPageSize {
		commands = commands[:store.DefaultPageSize]
		last := commands[len(commands)-1]
		cursor = search.Cursor(store.Position{At: last.SubmittedAt, Queue: last.Queue, ID: last.ID})
	}
	for _, command := range commands {
		page.Commands = append(page.Commands, viewCommand(command))
	}
	if page.From != "" {
		_, err := d.store.Summary(r.ctx, queue, page.From)
		page.FromJob = err == nil
	}
	page.link(sandboxPath(queue, id), cursor)
	page.Gauges = sandboxGauges(page.SandboxState)
	return r.render(http.StatusOK, "sandbox", id, page)
}

func sandboxGauges(s jobs.SandboxState) (gauges []gauge) {
	add := func(name string, usedMB float64, limitMB int) {
		gauges = append(gauges, gauge{name, number(usedMB) + " MB", count(int64(limitMB)) + " MB", share(usedMB, float64(limitMB))})
	}
	// One that has never started has used nothing, and may have no limits yet.
	if s.Kept == "" {
		return nil
	}
	if s.State == jobs.SandboxRunning {
		add("Memory", s.MemoryMB, s.Limits.MemoryMB)
	}
	add("Peak memory", s.PeakMemoryMB, s.Limits.MemoryMB)
	add("Disk", s.DiskMB, s.Limits.DiskMB)
	return gauges
}

// viewCommand shows the start of what a job ran. An invalid job's code cannot be told from its env values, and is left out.
func viewCommand(command store.Command) commandView {
	const maxLines, maxCharacters = 3, 240
	job, err := jobs.Decode(command.Job)
	if err != nil {
		return commandView{Entry: command.Entry}
	}
	whole := strings.TrimSpace(cmp.Or(strings.Join(describe(job).Commands, "\n"), job.Code))
	lines := strings.SplitN(whole, "\n", maxLines+1)
	text := fmt.Sprintf("%.*s", maxCharacters, strings.Join(lines[:min(len(lines), maxLines)], "\n"))
	if text != whole {
		text += " …"
	}
	return commandView{command.Entry, text, job.Context}
}
