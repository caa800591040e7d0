package testenv

import (
	"cmp"
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/runtimes/docker"
	"github.com/sandpit-run/sandpit/runtimes/images"
)

// Engine gives an engine on the machine's Docker daemon, with a deployment of its own and this tree's guest.
// It builds a default image that is missing.
func Engine(t testing.TB) *docker.Engine {
	t.Helper()
	return EngineWith(t, docker.Config{})
}

// EngineWith is Engine with further settings, such as NoCells. Engines that are given the same Deployment act as replicas.
func EngineWith(t testing.TB, config docker.Config) *docker.Engine {
	t.Helper()
	if config.Deployment == "" {
		config.Deployment = Deployment(t)
	}
	if config.GuestPath == "" {
		config.GuestPath = Guest(t)
	}
	if config.CurrentImages == nil {
		config.CurrentImages = images.Refs()
	}
	if config.BuildImage == nil {
		config.BuildImage = imageBuilder(t).Build
	}
	config.LongestJob = cmp.Or(config.LongestJob, time.Hour)
	engine, err := docker.New(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = engine.Close() }) // It stops the spawners, and can fail only to drop idle connections.
	return engine
}

// Image names a language's default image, which it builds first if need be. The image stays for later runs.
func Image(t testing.TB, language string) (ref string) {
	t.Helper()
	ref = images.Ref(language)
	if ref == "" {
		t.Fatalf("testenv: %s has no default image", language)
	}
	// Another test may be waiting for the same build.
	if _, err := imageBuilder(t).Build(context.WithoutCancel(t.Context()), ref); err != nil {
		t.Fatal(err)
	}
	return ref
}

var imageBuilder = once(func() (images.Builder, error) {
	store, err := docker.New(docker.Config{})
	if err == nil {
		atExit(store.Close)
	}
	return images.Builder{Store: store, Progress: os.Stderr}, err
})

// StandIns gives the images that stand in for the stock ones, by the name of the Compose setting that selects each.
func StandIns(t testing.TB) map[string]string {
	t.Helper()
	cmd := exec.Command(filepath.Join(Root(t), "deploy/compose/stand-ins.sh"))
	cmd.Stderr = os.Stderr
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v", cmd, err)
	}
	settings := map[string]string{}
	for _, line := range strings.Fields(string(output)) {
		name, ref, _ := strings.Cut(line, "=")
		settings[name] = ref
	}
	return settings
}
