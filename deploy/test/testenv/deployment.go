package testenv

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandpit-run/sandpit/deploy/test/testenv/must"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/docker"
)

const (
	deploymentLabel = "sandpit.deployment"
	spawnerLabel    = "sandpit.spawner"
	layersLabel     = "sandpit.layers"
)

// Deployment gives a name that no other test has. When the test ends, its containers, volumes and folders are removed,
// and the test fails if a cgroup outlasts them.
func Deployment(t testing.TB) string {
	t.Helper()
	must.Succeed(t, watchSpawners())
	name := "test-" + strings.ToLower(rand.Text()[:12])
	t.Cleanup(func() {
		if err := removeDeployment(name); err != nil {
			t.Errorf("testenv: %v", err)
		}
	})
	return name
}

// Sandboxes gives a function that lists a deployment's cells, and its containers that are in use, as a janitor sees them.
// A cell's id is its spawner's, a slash, and its name.
func Sandboxes(t testing.TB, deployment string) (list func() []runtimes.Resource) {
	t.Helper()
	engine, err := docker.New(docker.Config{Deployment: deployment})
	must.Succeed(t, err)
	t.Cleanup(func() { _ = engine.Close() }) // It only drops connections.
	return func() []runtimes.Resource {
		t.Helper()
		resources, err := engine.Resources(t.Context())
		must.Succeed(t, err)
		return slices.DeleteFunc(resources, func(r runtimes.Resource) bool { return r.Kind != runtimes.KindSandbox || !r.InUse })
	}
}

// Leftovers lists the containers, spawners among them, and the volumes that a deployment has on the machine's Docker daemon.
func Leftovers(deployment string) (containers, volumes []string, err error) {
	containers, containersErr := containersOf(deployment, true, deploymentLabel, spawnerLabel)
	volumes, volumesErr := volumesOf(deployment, deploymentLabel)
	return containers, volumes, errors.Join(containersErr, volumesErr)
}

// LayerVolumes lists the volume in which a deployment keeps unpacked layers, if it has one. Janitors leave that.
func LayerVolumes(deployment string) ([]string, error) { return volumesOf(deployment, layersLabel) }

func volumesOf(deployment, label string) (names []string, err error) {
	var listed struct{ Volumes []struct{ Name string } }
	err = askDocker(http.MethodGet, "/volumes?"+labelled(label, deployment), &listed)
	for _, volume := range listed.Volumes {
		names = append(names, volume.Name)
	}
	return names, err
}

// Remains lists all that a deployment has on the machine: its Leftovers, and the cgroups and folders of every spawner that it has had.
func Remains(deployment string) ([]string, error) {
	containers, volumes, err := Leftovers(deployment)
	return slices.Concat(containers, volumes, spawnerCgroups(deployment), socketDirs(deployment)), err
}

// Running lists a deployment's running containers, spawners among them.
func Running(deployment string) (ids []string, err error) {
	return containersOf(deployment, false, deploymentLabel, spawnerLabel)
}

func containersOf(deployment string, all bool, labels ...string) (ids []string, err error) {
	for _, label := range labels {
		var listed []struct{ ID string }
		err = errors.Join(err, askDocker(http.MethodGet, fmt.Sprintf("/containers/json?all=%t&%s", all, labelled(label, deployment)), &listed))
		for _, container := range listed {
			ids = append(ids, container.ID)
		}
	}
	return ids, err
}

func labelled(label, deployment string) (query string) {
	return "filters=" + url.QueryEscape(fmt.Sprintf(`{"label":[%q]}`, label+"="+deployment))
}

func removeDeployment(name string) error {
	// A removal that is already under way makes ours fail, so what counts is what the next listing shows.
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(50 * time.Millisecond) {
		containers, volumes, err := Leftovers(name)
		layers, layersErr := LayerVolumes(name)
		volumes, err = append(volumes, layers...), errors.Join(err, layersErr)
		folders := socketDirs(name)
		left := slices.Concat(containers, volumes, folders, spawnerCgroups(name))
		if err != nil || len(left) == 0 {
			return err
		}
		for _, id := range containers {
			err = errors.Join(err, askDocker(http.MethodDelete, "/containers/"+id+"?force=true&v=true", nil))
		}
		for _, name := range volumes {
			err = errors.Join(err, askDocker(http.MethodDelete, "/volumes/"+name, nil))
		}
		for _, folder := range folders {
			err = errors.Join(err, os.RemoveAll(folder))
		}
		if time.Now().After(deadline) {
			return errors.Join(fmt.Errorf("these are left: %s", left), err)
		}
	}
}
