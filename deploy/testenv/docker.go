package testenv

import (
	"context"
	"os"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/images"
	"github.com/sandpit-run/sandpit/runtimes/docker"
)

// Engine gives an engine on the machine's Docker daemon, with a deployment of its own and this tree's guest.
// It builds a default image that is missing.
func Engine(t testing.TB) *docker.Engine {
	t.Helper()
	builder := imageBuilder(t)
	engine, err := docker.New(docker.Config{
		Deployment: Deployment(t), GuestPath: Guest(t), LongestJob: time.Hour, BuildImage: builder.Build,
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = engine.Close() }) // it only drops idle connections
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
