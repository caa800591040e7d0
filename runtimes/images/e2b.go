package images

import (
	"slices"
	"strings"
)

// withE2B adds the images of E2B's default templates. They belong to no language, so they are built only when asked for.
// Their users work in their homes and install in /usr/local, as E2B's do, and not in the workspace.
func withE2B(all []recipe) []recipe {
	named := func(name string) recipe {
		return all[slices.IndexFunc(all, func(r recipe) bool { return r.name == name })]
	}
	python, node, r := named("python"), named("node"), named("r")
	small := recipe{
		name: "e2b-base", includes: []string{"node"},
		packages: slices.Concat(strings.Fields("python3 python3-pip python3-venv iproute2"), node.packages),
		omit:     node.omit,
		env: []string{
			"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/home/user/.local/bin",
			"NPM_CONFIG_PREFIX=/usr/local", "NODE_PATH=/usr/local/lib/node_modules",
		},
	}
	return append(all, small, recipe{
		name: "e2b-code-interpreter", includes: []string{small.name, "node", "python", "java"},
		packages: slices.Concat(small.packages, python.packages, strings.Fields("r-base-core default-jdk-headless")),
		omit:     slices.Concat(small.omit, python.omit, r.omit),
		env:      slices.Concat(small.env, []string{"MPLBACKEND=Agg"}),
	})
}
