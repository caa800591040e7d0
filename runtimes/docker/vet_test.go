package docker_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/deploy/test/localregistry/oci"
	"github.com/sandpit-run/sandpit/deploy/test/testenv"
	"github.com/sandpit-run/sandpit/runtimes"
)

func TestAJobsImageMayNotSteerTheMounts(t *testing.T) {
	t.Parallel()
	registry, config := withRegistry(t)
	engine := testenv.EngineWith(t, config)
	type names = map[string]string
	data := names{"/data/deep/seed": "seed\n"}
	for i, c := range []struct {
		image oci.Image
		says  string
	}{
		{oci.Image{Links: names{"/.sandpit": "/absent"}}, "/.sandpit must be absent"},
		{oci.Image{Files: names{"/.spawner/file": ""}}, "/.spawner must be absent"},
		{oci.Image{Files: names{"/caches": ""}}, "/caches must be absent"},
		{oci.Image{Files: data, Links: names{"/workspace": "data"}}, `"/workspace" must be a folder`},
		{oci.Image{Files: data, Links: names{"/link": "data"}, Volumes: []string{"/link"}}, `"/link" must be a folder`},
		{oci.Image{Files: data, Links: names{"/link": "data"}, Volumes: []string{"/link/deep"}}, `"/link" must be a folder`},
		{oci.Image{Volumes: []string{"data/../.spawner/store"}}, `VOLUME "/.spawner/store"`},
		{oci.Image{Volumes: []string{"/tmp/seeds"}}, `VOLUME "/tmp/seeds"`},
		{oci.Image{Volumes: []string{strings.Repeat("/a", 65)}}, "more than 64 folders"},
	} {
		ref, _ := registry.Push(fmt.Sprint("odd:", i), c.image)
		if _, err := engine.DescribeImage(t.Context(), ref); !errors.Is(err, runtimes.ErrBadImage) || !strings.Contains(err.Error(), c.says) {
			t.Errorf("want %q: %v", c.says, err)
		}
	}

	ref, _ := registry.Push("usual:1", oci.Image{Shell: true, Files: data, Volumes: []string{"/data/deep", "/tmp", "/new"}})
	spec := runtimes.Spec{Image: describe(t, engine, ref).Pinned, Size: small, User: "root", Storage: runtimes.Storage{WritableRoot: true}}
	for _, name := range []string{runtimes.Docker, runtimes.GVisor} {
		wantOutput(t, start(t, engine.Runtime(name), spec), "id -un; echo more >>/data/deep/seed; cat /data/deep/seed", "root\nseed\nmore\n")
	}
}
