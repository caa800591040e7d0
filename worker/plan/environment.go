package plan

import "github.com/sandpit-run/sandpit/runtimes"

// Environment is where a job runs in place of its language's image: a template, an image, or the root that an earlier job has kept.
type Environment struct {
	Image string
	// Env is the image's variables with the template's over them, and Dir its WORKDIR.
	Env []string
	Dir string
	// Root lies over the image.
	Root []runtimes.Layer
}
