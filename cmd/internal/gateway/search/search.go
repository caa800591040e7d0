// Package search reads the filters of history, for the API, the dashboard and the command line alike.
package search

import (
	"context"
	"encoding/base64"
	"fmt"
	"math"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes/languages"
	"github.com/sandpit-run/sandpit/store"
)

func invalid(parameter, format string, args ...any) error {
	return &jobs.InvalidError{Field: parameter, Problem: fmt.Sprintf(format, args...)}
}

// Parse reads a query string, in which an empty value is no filter. An error is a *jobs.InvalidError that names the parameter.
func Parse(query url.Values) (filter store.Filter, err error) {
	if err := checkNames(query, []string{"id", "sandbox", "token", "language", "since", "until", "limit", "cursor"}, []string{"queue", "status", "label"}); err != nil {
		return filter, err
	}
	one := func(name string) string { return strings.TrimSpace(query.Get(name)) }
	filter = store.Filter{ID: one("id"), Sandbox: one("sandbox"), Token: one("token"), Language: Language(one("language")), Limit: store.DefaultPageSize}
	if filter.Queues, err = readQueues(query["queue"]); err != nil {
		return filter, err
	}
	if filter.Statuses, err = Statuses(List(query["status"])); err != nil {
		return filter, invalid("status", "%v", err)
	}
	if filter.Labels, err = Labels(query["label"]); err != nil {
		return filter, err
	}
	if text := one("limit"); text != "" {
		if filter.Limit, err = strconv.Atoi(text); err != nil || filter.Limit < 1 || filter.Limit > store.MaxPageSize {
			return filter, invalid("limit", "must be a whole number from 1 to %d, not %.32q", store.MaxPageSize, text)
		}
	}
	if filter.Since, err = readBound("since", one("since")); err != nil {
		return filter, err
	}
	if filter.Until, err = readBound("until", one("until")); err != nil {
		return filter, err
	}
	if !filter.Until.IsZero() && filter.Until.Before(filter.Since) {
		return filter, invalid("until", "is before since")
	}
	after, err := ReadCursor(one("cursor"))
	if !after.At.IsZero() {
		filter.After = &store.Entry{SubmittedAt: after.At, Queue: after.Queue, ID: after.ID}
	}
	return filter, err
}

func checkNames(query url.Values, single, repeatable []string) error {
	for name, values := range query {
		if known := slices.Concat(single, repeatable); !slices.Contains(known, name) {
			return invalid(fmt.Sprintf("%.64s", name), "unknown filter; there are %s", strings.Join(known, ", "))
		}
		if len(values) > 1 && !slices.Contains(repeatable, name) {
			return invalid(name, "appears twice")
		}
	}
	return nil
}

func readQueues(values []string) ([]string, error) {
	queues := List(values)
	for _, queue := range queues {
		if err := jobs.CheckQueue(queue); err != nil {
			return nil, err
		}
	}
	return queues, nil
}

// List reads a parameter that may be repeated, or hold commas.
func List(values []string) []string {
	return strings.FieldsFunc(strings.Join(values, ","), func(r rune) bool { return r == ',' || r == ' ' })
}

// Language turns an alias of a built-in language into the name that history holds.
// It leaves one that may be the name of an operator's profile.
func Language(text string) string {
	if name, known := languages.BuiltIn().Find(text); known && (!languages.GivesWay(name) || strings.EqualFold(name, text)) {
		return name
	}
	return text
}

// Statuses reads the names of statuses, in any letter case.
func Statuses(names []string) (statuses []jobs.Status, err error) {
	for _, name := range names {
		status := jobs.Status(strings.ToLower(name))
		if !slices.Contains(store.Statuses, status) {
			return nil, fmt.Errorf("%.32q is not one of %s", name, strings.Trim(fmt.Sprint(store.Statuses), "[]"))
		}
		statuses = append(statuses, status)
	}
	return statuses, nil
}

// Labels reads pairs of the form name=value.
func Labels(pairs []string) (map[string]string, error) {
	labels := map[string]string{}
	for _, pair := range pairs {
		if pair == "" {
			continue
		}
		name, value, ok := strings.Cut(pair, "=")
		if earlier, repeated := labels[name]; !ok || repeated && earlier != value {
			return nil, invalid("label", "must be name=value, with each name once, not %.80q", pair)
		}
		labels[name] = value
	}
	return labels, nil
}

func readBound(parameter, text string) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	// The plus of a time zone arrives as a space unless the caller escaped it.
	if zone := strings.LastIndex(text, " "); zone > len(time.DateOnly) {
		text = text[:zone] + "+" + text[zone+1:]
	}
	moment, err := Moment(text, time.UTC)
	if err != nil {
		return moment, invalid(parameter, "%v", err)
	}
	return moment, nil
}

// Store holds the history of jobs.
type Store interface {
	History(ctx context.Context, filter store.Filter) ([]store.Entry, error)
}

// Page returns the jobs that a filter from Parse selects, and the cursor of the next page, which is empty on the last.
func Page(ctx context.Context, history Store, filter store.Filter) (entries []store.Entry, cursor string, err error) {
	size := filter.Limit
	filter.Limit++
	if entries, err = history.History(ctx, filter); err != nil || len(entries) <= size {
		return entries, "", err
	}
	entries = entries[:size]
	last := entries[size-1]
	return entries, Cursor(store.Position{At: last.SubmittedAt, Queue: last.Queue, ID: last.ID}), nil
}

// Cursor names the page that follows a row.
func Cursor(last store.Position) string {
	return base64.RawURLEncoding.EncodeToString([]byte(last.At.UTC().Format(time.RFC3339Nano) + " " + last.Queue + " " + last.ID))
}

// ReadCursor reads what Cursor gives. An empty one is the start.
func ReadCursor(cursor string) (store.Position, error) {
	if cursor == "" {
		return store.Position{}, nil
	}
	text, err := base64.RawURLEncoding.DecodeString(cursor)
	if parts := strings.SplitN(string(text), " ", 3); err == nil && len(parts) == 3 {
		if at, err := time.Parse(time.RFC3339Nano, parts[0]); err == nil {
			return store.Position{At: at, Queue: parts[1], ID: parts[2]}, nil
		}
	}
	return store.Position{}, invalid("cursor", "is not the next_cursor of a page")
}

// Moment reads an age or a time. A time that names no zone is taken to be in the given one.
func Moment(text string, zone *time.Location) (time.Time, error) {
	if age, err := Duration(text); err == nil && age >= 0 {
		return time.Now().Add(-age), nil
	}
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if parsed, err := time.ParseInLocation(layout, strings.Replace(text, " ", "T", 1), zone); err == nil {
			return parsed, nil
		}
	}
	return time.Time{}, fmt.Errorf("must be an age such as 90m or 7d, a date such as 2030-01-31, or a time such as 2030-01-31T12:00:00Z, not %.48q", text)
}

// Duration is time.ParseDuration with days too, as in 30d.
func Duration(text string) (time.Duration, error) {
	length, err := time.ParseDuration(text)
	if days, found := strings.CutSuffix(text, "d"); found && strings.Trim(days, "0123456789.") == "" {
		if length, err = time.ParseDuration(days + "h"); length > math.MaxInt64/24 {
			return 0, fmt.Errorf("%q is too long a time", text)
		}
		length *= 24
	}
	if err != nil {
		return 0, fmt.Errorf("expected a duration such as 90s, 12h or 30d, not %q", text)
	}
	return length, nil
}
