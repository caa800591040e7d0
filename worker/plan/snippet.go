package plan

import (
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/languages"
)

// buildApart runs a build in the folder $1, among links to all of the workspace but the names in $2, which the build makes.
// The file $3, if there is one, holds arguments of the run step, and must then name those from the workspace.
const buildApart = `cd "$1" || exit; made=$2 arguments=$3; shift 3
ln -s ../* ../.[!.]* . 2>/dev/null; rm -f -- '*' "${PWD##*/}" $made
"$@" || exit
[ -z "$arguments" ] || for name in $made; do sed -i "s|\([ :]\)$name\([ :/]\)|\1$PWD/$name\2|g" "$arguments"; done`

// buildsPrivately reports whether a job's code can be built in a folder of its own, and yet run in the workspace.
func (o Offer) buildsPrivately(job jobs.Job, sandbox jobs.Sandbox) bool {
	profile := o.profileIn(job, sandbox)
	return isOnlyCode(job) && !profile.Build.IsZero() && !strings.Contains(profile.Main, "/") &&
		slices.ContainsFunc(profile.Run.Argv, func(argument string) bool { return builtFile(profile, argument) != "" })
}

// builtFile gives the file that an argument of the run step names, such as ./main, main.js or @.classes/run, if the build makes that.
func builtFile(profile languages.Profile, argument string) string {
	stem := strings.TrimSuffix(profile.Main, path.Ext(profile.Main))
	name := strings.TrimPrefix(argument, "@")
	if name == argument && !strings.HasPrefix(name, "./") && !strings.HasPrefix(name, stem+".") || !filepath.IsLocal(name) {
		return ""
	}
	return path.Clean(name)
}

// buildIn moves a compiled program's source and its build to the folder Private, so that neither replaces a file of the workspace.
func (c *Command) buildIn(profile languages.Profile) {
	folder, build, run := path.Join(runtimes.WorkspaceDir, c.Private), &c.Steps[0], &c.Steps[1]
	c.Files[0].Path = path.Join(c.Private, profile.Main)
	var made []string
	arguments := ""
	run.Argv = slices.Clone(run.Argv)
	for i := len(run.Argv) - len(profile.Run.Argv); i < len(run.Argv); i++ {
		file := builtFile(profile, run.Argv[i])
		if file == "" {
			continue
		}
		if top, _, _ := strings.Cut(file, "/"); top != profile.Main {
			made = append(made, top)
		}
		if strings.HasPrefix(run.Argv[i], "@") {
			run.Argv[i], arguments = "@"+path.Join(folder, file), file
		} else {
			run.Argv[i] = path.Join(folder, file)
		}
	}
	build.Argv = slices.Concat([]string{"/bin/sh", "-c", buildApart, "build", folder, strings.Join(made, " "), arguments}, build.Argv)
}
