package search

import (
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/store"
)

// ParseSandboxes is Parse for a search of live sandboxes.
func ParseSandboxes(query url.Values) (filter store.SandboxSearch, err error) {
	if err := checkNames(query, []string{"id", "cursor"}, []string{"queue", "state", "label"}); err != nil {
		return filter, err
	}
	filter = store.SandboxSearch{ID: strings.TrimSpace(query.Get("id")), Limit: store.DefaultPageSize}
	if filter.Queues, err = readQueues(query["queue"]); err != nil {
		return filter, err
	}
	if filter.States, err = SandboxStates(List(query["state"])); err != nil {
		return filter, invalid("state", "%v", err)
	}
	if filter.Labels, err = Labels(query["label"]); err != nil {
		return filter, err
	}
	filter.After, err = ReadCursor(query.Get("cursor"))
	return filter, err
}

// SandboxStates reads the names of live sandboxes' states, in any letter case.
func SandboxStates(names []string) (states []string, err error) {
	for _, name := range names {
		if !slices.Contains(store.SandboxStates, strings.ToLower(name)) {
			return nil, fmt.Errorf("%.32q is not one of %s", name, strings.Join(store.SandboxStates, " "))
		}
		states = append(states, strings.ToLower(name))
	}
	return states, nil
}
