package app

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
)

// withNoRunscRegistered opens the backends on a daemon that only describes itself.
func withNoRunscRegistered(t *testing.T, settings BackendSettings, log io.Writer) *backends {
	daemon := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Api-Version", "1.41")
		fmt.Fprint(w, `{"Runtimes":{"runc":{}}}`)
	}))
	t.Cleanup(daemon.Close)
	settings.DockerHost, settings.Guest = "tcp://"+daemon.Listener.Addr().String(), os.Args[0]
	p := NewProcess(terminal.Console{Stderr: log}, LogSettings{Level: "warn", Format: "json"}, "")
	t.Cleanup(p.Close)
	backends, err := settings.open(p, "test")
	if err != nil {
		t.Fatal(err)
	}
	return backends
}

func TestCellsNeedNoRegisteredRunsc(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("PATH", dir)
	t.Chdir(dir)
	if err := errors.Join(os.WriteFile("runsc", nil, 0o700), os.WriteFile("named", nil, 0o700), os.WriteFile("text", nil, 0o600)); err != nil {
		t.Fatal(err)
	}
	for named, want := range map[string]string{"": "runsc", "named": "named"} {
		b := withNoRunscRegistered(t, BackendSettings{Runsc: named, RunscPlatform: "kvm"}, io.Discard)
		if chosen, err := (OfferSettings{}).openDefault(t.Context(), b); err != nil || chosen.Name() != "gvisor" {
			t.Errorf("with %q named: %v, %v", named, chosen, err)
		}
		if got := b.docker; got.Runsc != filepath.Join(dir, want) || got.RunscOnlyFound != (named == "") || got.RunscPlatform != "kvm" {
			t.Errorf("with %q named: %+v", named, got)
		}
	}
	for _, named := range []string{"missing", "text", "."} {
		b := withNoRunscRegistered(t, BackendSettings{Runsc: named}, io.Discard)
		if _, err := (OfferSettings{}).openDefault(t.Context(), b); err == nil || !strings.Contains(err.Error(), "SANDPIT_RUNSC") {
			t.Errorf("with %q named: %v", named, err)
		}
	}
}

func TestWithoutGVisorTheDefaultWarnsOnceAndANamedOneFails(t *testing.T) {
	var log strings.Builder
	backends := withNoRunscRegistered(t, BackendSettings{Cells: "off", Runsc: os.Args[0]}, &log)
	if chosen, err := (OfferSettings{}).openOffered(t.Context(), backends); err != nil || len(chosen) != 1 || chosen[0].Name() != "docker" {
		t.Errorf("by default: %v, %v", chosen, err)
	}
	if _, err := (OfferSettings{RuntimeSettings: RuntimeSettings{Runtime: "docker"}}).openOffered(t.Context(), backends); err != nil || strings.Count(log.String(), "no gVisor") != 1 {
		t.Errorf("with docker named: %v, and the log is %s", err, &log)
	}
	if chosen, err := (OfferSettings{RuntimeSettings: RuntimeSettings{Runtime: "gvisor"}}).openOffered(t.Context(), backends); err == nil || !strings.Contains(err.Error(), "no runsc") {
		t.Errorf("with gvisor named: %v, %v", chosen, err)
	}
	// This is the choice of verify and of a cache's fill.
	if chosen, err := (OfferSettings{Runtimes: List{"gvisor"}}).openDefault(t.Context(), backends); err == nil || !strings.Contains(err.Error(), "no runsc") {
		t.Errorf("with only gvisor listed: %v, %v", chosen, err)
	}
}

func TestAnIdleWorkerReturnsItsGarbage(t *testing.T) {
	const garbage = 64 << 20
	runtime.KeepAlive(make([]byte, garbage))
	before, _ := memoryUse()
	// Well before the runtime's own collection, which comes after two minutes.
	ctx, stop := context.WithTimeout(t.Context(), testenv.Patience/2)
	var group sync.WaitGroup
	defer group.Wait()
	defer stop()
	group.Go(func() { returnIdleMemory(ctx, time.Millisecond, func() bool { return true }) })
	for held := before; held > before-garbage/2; held, _ = memoryUse() {
		if time.Sleep(5 * time.Millisecond); ctx.Err() != nil {
			t.Fatalf("it holds %d bytes of %d", held, before)
		}
	}
}

func TestTheRuntimesOffered(t *testing.T) {
	for _, c := range []struct {
		settings  RuntimeSettings
		only      string
		hasGVisor bool
		want      string
	}{
		{RuntimeSettings{}, "", true, "gvisor docker"},
		{RuntimeSettings{}, "", false, "docker"},
		{RuntimeSettings{Runtime: "docker"}, "", true, "docker gvisor"},
		// It stays on the list, so that opening it fails and nothing weaker takes its place.
		{RuntimeSettings{Runtime: "gvisor"}, "", false, "gvisor docker"},
		{RuntimeSettings{Runtime: "microvm"}, "", true, "microvm gvisor docker"},
		{RuntimeSettings{}, "gvisor", true, "gvisor"},
		{RuntimeSettings{}, "docker MicroVM", true, "microvm docker"},
		{RuntimeSettings{UnsafeNative: true}, "", false, "docker native"},
		{RuntimeSettings{Runtime: "docker"}, "gvisor", true, ""},
		{RuntimeSettings{}, "runc", true, ""},
	} {
		got, err := OfferSettings{c.settings, strings.Fields(c.only)}.offered(c.hasGVisor)
		if !slices.Equal(got, strings.Fields(c.want)) || (err != nil) != (c.want == "") {
			t.Errorf("%+v: got %v, %v", c, got, err)
		}
	}
}
