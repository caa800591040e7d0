package testenv

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os/exec"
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
	filter := "--filter=label=sandpit.deployment=" + deployment
	containers, containersErr := dockerWords("ps", "--all", "--quiet", filter)
	volumes, volumesErr := dockerWords("volume", "ls", "--quiet", filter)
	return containers, volumes, errors.Join(containersErr, volumesErr)
}

func removeDeployment(name string) error {
	// A removal that is already under way makes ours fail, so what counts is what the next listing shows.
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(50 * time.Millisecond) {
		containers, volumes, err := Leftovers(name)
		if err != nil || len(containers)+len(volumes) == 0 {
			return err
		}
		if len(containers) > 0 {
			_, err = dockerWords(append([]string{"rm", "--force", "--volumes"}, containers...)...)
		}
		if len(volumes) > 0 {
			_, err = dockerWords(append([]string{"volume", "rm"}, volumes...)...)
		}
		if err != nil && time.Now().After(deadline) {
			return err
		}
	}
}

func dockerWords(args ...string) ([]string, error) {
	var stderr strings.Builder
	cmd := exec.Command("docker", args...)
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", cmd, err, &stderr)
	}
	return strings.Fields(string(output)), nil
}
