package docker

import (
	"crypto/rand"
	"strconv"
	"strings"
	"time"
)

const (
	labelDeployment = "sandpit.deployment"
	// labelSpawner takes its place on a spawner, which janitors from before cells would remove.
	labelSpawner = "sandpit.spawner"
	// labelLayers takes its place on the volume of unpacked layers, which must outlast its spawners, and keeps its own budget.
	labelLayers = "sandpit.layers"
	// labelExpires is a container's hard maximum age, in Unix seconds. A live sandbox has none.
	labelExpires = "sandpit.expires"
	// labelHelper marks a container that is in use although it does not run.
	labelHelper = "sandpit.helper"
	// labelContent names what a volume holds.
	labelContent = "sandpit.content"
	// labelImage marks a default image. Deployments on one daemon share those.
	labelImage = "sandpit.image"

	// deadlineMark comes before a job's deadline in a container's name: labels cannot change, names can.
	deadlineMark = "-until-"
)

func newName() string {
	return "sandpit-" + strings.ToLower(rand.Text()[:16])
}

func (e *Engine) containerLabels(maxAge time.Duration) map[string]string {
	return map[string]string{
		labelDeployment: e.config.Deployment,
		labelExpires:    strconv.FormatInt(time.Now().Add(maxAge).Unix(), 10),
	}
}

func (e *Engine) helperLabels() map[string]string {
	labels := e.containerLabels(helperMaxAge)
	labels[labelHelper] = "true"
	return labels
}

// deadlineOf is the earlier of the job's deadline and the maximum age. A container with our
// deployment's label and neither of those was not made by a worker, and is due from its creation.
func deadlineOf(name string, labels map[string]string, created time.Time) time.Time {
	_, jobDeadline, _ := strings.Cut(name, deadlineMark)
	var deadline time.Time
	for _, text := range []string{labels[labelExpires], jobDeadline} {
		seconds, err := strconv.ParseInt(text, 10, 64)
		if at := time.Unix(seconds, 0); err == nil && (deadline.IsZero() || at.Before(deadline)) {
			deadline = at
		}
	}
	if deadline.IsZero() {
		return created
	}
	return deadline
}
