package plan

import (
	"fmt"

	"github.com/sandpit-run/sandpit/jobs"
)

// JobFormat rises with each release that gives jobs new fields.
const JobFormat = 3

// LayersFormat is the first whose workers know environments, live sandboxes, and workspaces that are kept as layers.
const LayersFormat = 2

// TenantsFormat is the first whose workers heed a queue's settings and quotas, and know secrets.
const TenantsFormat = 3

// FieldUnknownTo names a field of a valid job that a worker of that format does not know, or is empty.
func FieldUnknownTo(format int, job jobs.Job) string {
	switch {
	case format < TenantsFormat && len(job.Secrets) > 0:
		return "secrets"
	case format >= LayersFormat:
		return ""
	case job.Sandbox != "":
		return "sandbox"
	case job.BuildTemplate != nil:
		return "build_template"
	case job.Template != "":
		return "template"
	case job.Image != "":
		return "image"
	case job.Cwd != "":
		return "cwd"
	case job.User != "":
		return "user"
	case job.WritableRoot:
		return "writable_root"
	case format >= 1:
		return ""
	// A valid job has check and stop_on_failure only with tests.
	case len(job.Tests) > 0:
		return "tests"
	case job.Limits.CPUS > 0:
		return "limits.cpu_s"
	case job.BuildLimits.CPUS > 0:
		return "build_limits.cpu_s"
	}
	for i, step := range job.Steps {
		if step.Limits.CPUS > 0 {
			return fmt.Sprintf("steps[%d].limits.cpu_s", i)
		}
	}
	return ""
}
