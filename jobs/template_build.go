package jobs

import (
	"encoding/hex"
	"reflect"
	"strings"
)

// TemplateBuild makes a job the build of a template. Its language is "dockerfile", and its code the Dockerfile.
type TemplateBuild struct {
	Name string `json:"name"`
	// Args are the values of the Dockerfile's ARGs.
	Args map[string]string `json:"args,omitempty"`
	// NoCache runs every step again.
	NoCache bool `json:"no_cache,omitempty"`
	// ContextSHA256 is the hash, in hexadecimal, of the object job/<id>/context: the tar archive that COPY reads.
	ContextSHA256 string `json:"context_sha256,omitempty"`
}

func (j Job) checkTemplateBuild() error {
	build := j.BuildTemplate
	if build == nil {
		return nil
	}
	if j.Language != "dockerfile" || j.Code == "" {
		return invalid("build_template", `needs the language "dockerfile", and the Dockerfile as code`)
	}
	if sum, err := hex.DecodeString(build.ContextSHA256); err != nil || (len(sum) != 0 && len(sum) != 32) {
		return invalid("build_template.context_sha256", "must be 64 hexadecimal digits")
	}
	for field, value := range reflect.ValueOf(j).Fields() {
		switch name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name {
		// A token can add reuse to any job. It means nothing here.
		case "id", "queue", "language", "code", "build_template", "build_limits", "network", "runtime", "reuse", "start_within_s", "max_attempts", "labels":
		default:
			if !value.IsZero() {
				return invalid(name, "cannot be used with build_template")
			}
		}
	}
	if err := CheckTemplate(build.Name); err != nil {
		return invalid("build_template.name", "%s", err.(*InvalidError).Problem) //nolint:errorlint // It is never wrapped.
	}
	return checkEnv("build_template.args", build.Args)
}
