package images_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/sandpit-run/sandpit/runtimes/images"
	"github.com/sandpit-run/sandpit/runtimes/languages"
)

func TestProfilesNameTheCurrentRecipes(t *testing.T) {
	for name, profile := range languages.BuiltIn() {
		if want := images.Ref(name); profile.Image != want {
			t.Errorf("the recipe changed: set the image of %s to %q in languages.yaml", name, want)
		}
	}
}

func TestAPlainNameGivesTheCurrentImage(t *testing.T) {
	gcc := images.Ref("c")
	for name, want := range map[string]string{"sandpit/gcc": gcc, "sandpit/cpp": gcc, gcc: gcc, "gcc": "", "sandpit/gcc:old": "", "sandpit/base": ""} {
		if got := images.Named(name); got != want {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
}

// endMark stands for the end of a tar archive.
const endMark = "END"

// memoryStore keeps what was read to its end, or to an end mark, as Docker does.
type memoryStore struct {
	mu      sync.Mutex
	imports []string
	refusal error
}

func (s *memoryStore) HasImage(context.Context, string) (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.imports) > 0, nil
}

func (s *memoryStore) ImportImage(_ context.Context, _ string, rootfs io.Reader, _ []string) error {
	if s.refusal != nil {
		return s.refusal
	}
	content, err := io.ReadAll(rootfs)
	if err == nil || bytes.Contains(content, []byte(endMark)) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.imports = append(s.imports, string(content))
	}
	return err
}

// scripted gives a builder whose mmdebstrap is a script. The real one makes the images of every sandbox test.
func scripted(t *testing.T, script string) (images.Builder, *memoryStore) {
	t.Helper()
	dir, store := t.TempDir(), &memoryStore{}
	script = "#!/bin/sh\nPATH=/usr/bin:/bin\n[ \"$1\" = --unshare-helper ] && exit\n" + script
	if err := os.WriteFile(filepath.Join(dir, "mmdebstrap"), []byte(script), 0o700); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", dir)
	return images.Builder{Store: store, CacheDir: t.TempDir()}, store
}

func TestBuildsOfOneImageShareOneRun(t *testing.T) {
	builder, store := scripted(t, "sleep 0.2; printf rootfs >&3")
	var builds sync.WaitGroup
	for range 4 {
		builds.Go(func() {
			if ours, err := builder.Build(t.Context(), images.Ref("bash")); !ours || err != nil {
				t.Errorf("ours %v, error %v", ours, err)
			}
		})
	}
	builds.Wait()
	if len(store.imports) != 1 || store.imports[0] != "rootfs" {
		t.Fatalf("imported %q", store.imports)
	}
}

func TestAFailedBuildImportsNothing(t *testing.T) {
	builder, store := scripted(t, "printf half >&3; echo 'I: done' >&2; echo 'stage: unpacking packages' >&2; echo 'E: No space left' >&2; exit 1")
	var progress bytes.Buffer
	builder.Progress = &progress
	_, err := builder.Build(t.Context(), images.Ref("go"))
	if err == nil || !strings.HasSuffix(err.Error(), "exit status 1: E: No space left") || len(store.imports) > 0 {
		t.Errorf("error %v, imported %q", err, store.imports)
	}
	if !strings.Contains(progress.String(), "unpacking packages") {
		t.Errorf("progress: %q", &progress)
	}
}

func TestAnArchiveIsImportedOnlyIfItsBuildSucceeds(t *testing.T) {
	const archive = "(head -c 9M /dev/zero; printf " + endMark + "; head -c 1M /dev/zero) >&3; exit "
	builder, store := scripted(t, archive+"2")
	if _, err := builder.Build(t.Context(), images.Ref("go")); err == nil || len(store.imports) > 0 {
		t.Errorf("after a failure: error %v, %d imports", err, len(store.imports))
	}
	builder, store = scripted(t, archive+"0")
	if _, err := builder.Build(t.Context(), images.Ref("go")); err != nil || len(store.imports) != 1 || len(store.imports[0]) != 10<<20+len(endMark) {
		t.Errorf("after a success: error %v, %d imports", err, len(store.imports))
	}
}

func TestARefusedImportEndsTheBuild(t *testing.T) {
	builder, store := scripted(t, "exec yes >&3")
	store.refusal = errors.New("no room")
	if _, err := builder.Build(t.Context(), images.Ref("c")); !errors.Is(err, store.refusal) {
		t.Fatalf("got %v", err)
	}
}

func TestMissingMmdebstrapGivesTheNextStep(t *testing.T) {
	builder, _ := scripted(t, "")
	t.Setenv("PATH", t.TempDir())
	_, err := builder.Build(t.Context(), images.Ref("python"))
	if err == nil || !strings.Contains(err.Error(), "apt-get install mmdebstrap") || strings.Contains(err.Error(), "\n") {
		t.Fatalf("got %v", err)
	}
}

func TestAnOperatorsImageIsNotBuilt(t *testing.T) {
	builder, store := scripted(t, "printf rootfs >&3")
	if ours, err := builder.Build(t.Context(), "ruby:3"); ours || err != nil || len(store.imports) > 0 {
		t.Fatalf("ours %v, error %v, imported %q", ours, err, store.imports)
	}
}
