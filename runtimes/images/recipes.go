// Package images builds the default sandbox images from Debian packages, with no image registry.
//
// Packages are only unpacked, which is several times quicker than installing them. The scripts in
// recipes/ then do the little that the packages' own scripts would have done.
package images

import (
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes"
)

const suite = "trixie"

// files holds the recipes' scripts, and the keys that sign the suite, from the debian-archive-keyring
// package: Ubuntu's own copies are too old.
//
//go:embed recipes keys
var files embed.FS

// recipe describes one image. Its folder in recipes/, if any, holds setup.sh and what that needs.
type recipe struct {
	name      string
	languages []string
	packages  []string
	// omit names dependencies that are large, and that nothing a job does would use.
	omit []string
	env  []string
}

// What a job installs goes below these, so that it is kept with the workspace.
const (
	installDir = runtimes.WorkspaceDir + "/.local"
	cacheDir   = runtimes.WorkspaceDir + "/.cache"
	searchPath = installDir + "/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)

var base = recipe{
	name: "base",
	packages: strings.Fields(`base-files bash bc bsdutils bzip2 ca-certificates coreutils curl dash
		debianutils diffutils findutils grep gzip hostname jq libc-bin locales-all make mawk ncurses-base
		ncurses-bin netbase patch perl-base procps sed tar tzdata tzdata-legacy unzip util-linux xz-utils zip`),
	omit: strings.Fields("debconf dpkg init-system-helpers libc-l10n libpam-modules libpam-runtime"),
	env:  []string{"LANG=C.UTF-8"},
}

var recipes = []recipe{
	{
		name: "bash", languages: []string{"bash"},
		env: []string{"PATH=" + searchPath},
	},
	{
		name: "python", languages: []string{"python"},
		packages: strings.Fields(`python3 python3-pip python3-venv python3-setuptools python3-pytest
			python3-numpy libopenblas0-pthread python3-pandas python3-matplotlib`),
		omit: strings.Fields(`libjs-jquery libjs-jquery-ui python3-fs python3-lxml python3-pil.imagetk
			python3-scipy python3-sympy python3-ufolib2 unicode-data`),
		env: []string{"PATH=" + searchPath, "PYTHONUSERBASE=" + installDir, "MPLBACKEND=Agg"},
	},
	{
		name: "node", languages: []string{"node", "typescript"},
		packages: strings.Fields("nodejs npm node-typescript"),
		omit:     strings.Fields("eslint gyp libnode-dev webpack"),
		env: []string{
			"PATH=" + searchPath + ":" + runtimes.WorkspaceDir + "/node_modules/.bin",
			"NPM_CONFIG_PREFIX=" + installDir,
		},
	},
	{
		name: "gcc", languages: []string{"c", "cpp"},
		// Programs written for SandboxFusion can count on OpenSSL and on Boost's headers.
		packages: strings.Fields("g++ libc6-dev libssl-dev libboost-dev"),
		env:      []string{"PATH=" + searchPath, "LD_PRELOAD=/usr/local/lib/libsandpit-stdout.so"},
	},
	{
		name: "go", languages: []string{"go"},
		packages: strings.Fields("golang-go"),
		env: []string{
			"PATH=" + searchPath,
			"GOCACHEPROG=/usr/local/libexec/layered-cache /var/cache/go-build " + cacheDir + "/go-build",
			"GOMODCACHE=" + cacheDir + "/go-mod", "GOBIN=" + installDir + "/bin",
			"GOFLAGS=-modcacherw", "GOTOOLCHAIN=local",
		},
	},
	{
		name: "rust", languages: []string{"rust"},
		packages: strings.Fields("rustc cargo gcc libc6-dev"),
		env:      []string{"PATH=" + searchPath, "CARGO_HOME=" + cacheDir + "/cargo", "CARGO_INSTALL_ROOT=" + installDir},
	},
}

// Ref names the default image of a language, or is empty if there is none.
func Ref(language string) string {
	for _, r := range recipes {
		if slices.Contains(r.languages, language) {
			return r.ref()
		}
	}
	return ""
}

// Refs names every default image.
func Refs() []string {
	refs := make([]string, len(recipes))
	for i, r := range recipes {
		refs[i] = r.ref()
	}
	return refs
}

// ref is tagged with a hash of all that goes into the image, so a changed recipe is built anew.
func (r recipe) ref() string {
	inputs := fmt.Appendf(nil, "%s %q", suite, [][]string{base.packages, base.omit, base.env, r.packages, r.omit, r.env})
	for _, part := range []recipe{base, r} {
		names, _ := fs.Glob(files, path.Join("recipes", part.name, "*")) // The pattern is well formed.
		for _, name := range names {
			content, _ := files.ReadFile(name) // Embedded files are always there.
			inputs = fmt.Appendf(inputs, "%q %q", name, content)
		}
	}
	sum := sha256.Sum256(inputs)
	return fmt.Sprintf("sandpit/%s:%x", r.name, sum[:6])
}
