package testenv

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"
)

// Deployment gives a name that no other test has. Its containers and volumes are removed when the test ends.
func Deployment(t testing.TB) string {
	t.Helper()
	name := "test-" + strings.ToLower(rand.Text()[:12])
	t.Cleanup(func() {
		if err := removeDeployment(name); err != nil {
			t.Errorf("testenv: %v", err)
		}
	})
	return name
}

// Leftovers lists the containers and volumes that a deployment has on the machine's Docker daemon.
func Leftovers(deployment string) (containers, volumes []string, err error) {
	containers, containersErr := containersOf(deployment, true)
	var listed struct{ Volumes []struct{ Name string } }
	volumesErr := askDocker(http.MethodGet, "/volumes?"+labelled(deployment), &listed)
	for _, volume := range listed.Volumes {
		volumes = append(volumes, volume.Name)
	}
	return containers, volumes, errors.Join(containersErr, volumesErr)
}

// Running lists a deployment's running containers.
func Running(deployment string) (ids []string, err error) { return containersOf(deployment, false) }

func containersOf(deployment string, all bool) (ids []string, err error) {
	var listed []struct{ ID string }
	err = askDocker(http.MethodGet, fmt.Sprintf("/containers/json?all=%t&%s", all, labelled(deployment)), &listed)
	for _, container := range listed {
		ids = append(ids, container.ID)
	}
	return ids, err
}

func labelled(deployment string) (query string) {
	return "filters=" + url.QueryEscape(fmt.Sprintf(`{"label":[%q]}`, "sandpit.deployment="+deployment))
}

func removeDeployment(name string) error {
	// A removal that is already under way makes ours fail, so what counts is what the next listing shows.
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(50 * time.Millisecond) {
		containers, volumes, err := Leftovers(name)
		if err != nil || len(containers)+len(volumes) == 0 {
			return err
		}
		for _, id := range containers {
			err = errors.Join(err, askDocker(http.MethodDelete, "/containers/"+id+"?force=true&v=true", nil))
		}
		for _, name := range volumes {
			err = errors.Join(err, askDocker(http.MethodDelete, "/volumes/"+name, nil))
		}
		if err != nil && time.Now().After(deadline) {
			return err
		}
	}
}
