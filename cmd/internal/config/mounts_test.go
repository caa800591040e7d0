package config_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
)

func TestMountsAreResolved(t *testing.T) {
	data, link := t.TempDir(), filepath.Join(t.TempDir(), "link")
	if err := os.Symlink(data, link); err != nil {
		t.Fatal(err)
	}
	file := mustLoad(t, fmt.Sprintf("mounts: [{source: %q, target: /data/}]\nlanguages: {go: {mounts: [{source: %[1]q, target: /opt/go}]}}", link))
	all := []runtimes.Mount{{Source: data, Target: "/data"}, {Source: data, Target: "/opt/go"}}
	for language, want := range map[string][]runtimes.Mount{"go": all, "c": all[:1]} {
		if made, err := planWith(file, jobs.Job{Language: language, Code: "1"}); err != nil || !slices.Equal(made.Mounts, want) {
			t.Errorf("%s: got %v, %v", language, made.Mounts, err)
		}
	}
}

func TestDangerousMountsAreRefused(t *testing.T) {
	plain, other, daemon := t.TempDir(), t.TempDir(), t.TempDir()
	t.Setenv("DOCKER_HOST", "unix://"+daemon+"/later.sock")
	if err := errors.Join(
		os.Symlink("/etc", other+"/link"),
		os.WriteFile(other+"/file", nil, 0o600),
		os.MkdirAll(other+"/tree/deep", 0o700),
		syscall.Mknod(other+"/tree/deep/agent", syscall.S_IFSOCK|0o600, 0),
	); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct{ source, target, want string }{
		{"/", "/data", "Docker socket"},
		{"/var/run/docker.sock", "/data", "Docker socket"},
		{"/srv/../run/", "/data", "Docker socket"},
		{daemon, "/data", "Docker socket"},
		{other + "/tree", "/data", "is a socket"},
		{"/etc/ssl", "/data", "system folder"},
		{"/proc", "/data", "system folder"},
		{"/var/lib/docker", "/data", "system folder"},
		{"/home", "/data", "system folder"},
		{other + "/link", "/data", "is a link: /etc is a system folder"},
		{"/home/someone", "/data", "home folder"},
		{"/root/.ssh", "/data", "home folder"},
		{"data", "/data", "not an absolute path"},
		{other + "/absent", "/data", "no such file"},
		{other + "/file", "/data", "not a folder"},
		{plain, "", "target: \"\" is not an absolute path"},
		{plain, "/", "the sandbox needs"},
		{plain, "/workspace/data", "the sandbox needs"},
		{plain, "/usr", "the sandbox needs"},
		{plain, "/first/inner", "overlaps the mount at /first"},
	} {
		first, second := fmt.Sprintf("{source: %q, target: /first}", plain), fmt.Sprintf("{source: %q, target: %q}", c.source, c.target)
		for _, text := range []string{"mounts: [" + first + ", " + second + "]", "mounts: [" + first + "]\nlanguages: {c: {mounts: [" + second + "]}}"} {
			if _, err := load(t, text); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("%s at %s: got %v, want %s", c.source, c.target, err, c.want)
			}
		}
	}
}
