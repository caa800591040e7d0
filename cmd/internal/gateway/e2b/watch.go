package e2b

import (
	"cmp"
	"context"
	"path"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
)

type watchRequest struct {
	Path         string `json:"path"`
	Recursive    bool   `json:"recursive"`
	IncludeEntry bool   `json:"includeEntry"`
}

type fileEvent struct {
	Name  string `json:"name"`
	Type  string `json:"type"`
	Entry *entry `json:"entry,omitempty"`
}

// describeEvent gives the file as it is now, and no entry for one that has gone.
func (v *visit) describeEvent(folder jobs.FileInfo, event jobs.FileEvent, withEntry bool) fileEvent {
	described := fileEvent{Name: event.Name, Type: "EVENT_TYPE_" + strings.ToUpper(event.Op)}
	if withEntry && event.Op != "remove" && event.Op != "rename" {
		if info, err := v.root().Stat(v.Context(), path.Join(folder.Path, event.Name)); err == nil {
			if found, err := v.describe(info); err == nil {
				described.Entry = &found
			}
		}
	}
	return described
}

func watch(s *stream, request watchRequest) error {
	name, err := s.absolute(request.Path)
	if err != nil {
		return err
	}
	ctx, cancel := s.bounded()
	defer cancel()
	watcher, err := s.root().Watch(ctx, name, request.Recursive)
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	defer watcher.Close()
	if err := s.send(map[string]none{"start": {}}); err != nil {
		return err
	}
	return s.relay(ctx, map[string]none{"keepalive": {}}, func() (any, error) {
		event, err := watcher.Next()
		if err != nil {
			return nil, err
		}
		return map[string]fileEvent{"filesystem": s.describeEvent(watcher.Folder, event, request.IncludeEntry)}, nil
	})
}

// withEntries ends the id of a watcher whose events are to have entries. The sandbox's worker keeps all else.
const withEntries = ".entries"

type watcherID struct {
	ID string `json:"watcherId"`
}

func createWatcher(v *visit, request watchRequest) (any, error) {
	name, err := v.absolute(request.Path)
	if err != nil {
		return nil, err
	}
	opened, err := v.inside.OpenWatcher(v.Context(), "root", name, request.Recursive)
	if request.IncludeEntry {
		opened.ID += withEntries
	}
	return watcherID{opened.ID}, err
}

func pollWatcher(v *visit, request watcherID) (any, error) {
	id, entries := strings.CutSuffix(request.ID, withEntries)
	polled, err := v.inside.PollWatcher(v.Context(), id)
	events := []fileEvent{}
	for _, event := range polled.Events {
		events = append(events, v.describeEvent(polled.Folder, event, entries))
	}
	return map[string][]fileEvent{"events": events}, err
}

func removeWatcher(v *visit, request watcherID) (any, error) {
	return none{}, v.inside.CloseWatcher(v.Context(), strings.TrimSuffix(request.ID, withEntries))
}
