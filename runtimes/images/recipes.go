// Package images builds the default sandbox images from Debian packages, with no image registry.
//
// Packages are unpacked side by side, which is several times quicker than dpkg. The scripts in
// recipes/ then enter them in dpkg's database and have it configure them, so that apt works in the image.
//
// A build uses the host's own Debian source and apt's proxy settings, or else Debian's archive, and checks signatures against keys/.
// Builds share their downloads in ~/.cache/sandpit/images, which is safe to delete.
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
	// buildEnv sends what root installs to the image, and not to the workspace.
	buildEnv []string
	// includes names other recipes, whose scripts its own run.
	includes []string
}

// What a job installs goes below these, so that it is kept with the workspace.
const (
	installDir = runtimes.WorkspaceDir + "/.local"
	cacheDir   = runtimes.WorkspaceDir + "/.cache"
	searchPath = installDir + "/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)

var base = recipe{
	name: "base",
	// Any package may count on the essential ones without saying so, so all of those are here.
	packages: strings.Fields(`apt base-files base-passwd bash bc bsdextrautils bsdutils bzip2 ca-certificates coreutils curl dash
		debianutils diffutils dpkg file findutils git grep gzip hostname init-system-helpers jq less libc-bin locales-all make mawk
		ncurses-base ncurses-bin netbase passwd patch perl-base procps ripgrep sed sudo sysvinit-utils tar time tree tzdata
		tzdata-legacy unzip util-linux wget xxd xz-utils zip`),
	omit: strings.Fields("libc-l10n liberror-perl perl"),
	env:  []string{"LANG=C.UTF-8"},
}

var recipes = withE2B([]recipe{
	{
		name: "bash", languages: []string{"bash"},
		env: []string{"PATH=" + searchPath},
	},
	{
		name: "python", languages: []string{"python"},
		packages: strings.Fields(`python3 python3-pip python3-venv python3-setuptools python3-pytest
			python3-numpy libopenblas0-pthread python3-pandas python3-matplotlib python3-scipy python3-sympy
			python3-sklearn python3-sortedcontainers python3-networkx python3-requests python3-pil python3-seaborn
			python3-openpyxl python3-yaml python3-ipython fonts-wqy-microhei`),
		omit: strings.Fields(`libjs-jquery libjs-jquery-ui python3-fs python3-jedi python3-lxml python3-pil.imagetk
			python3-ufolib2 unicode-data`),
		env: []string{"PATH=" + searchPath, "PYTHONUSERBASE=" + installDir, "MPLBACKEND=Agg"},
	},
	{
		name: "node", languages: []string{"node", "typescript"},
		packages: strings.Fields("nodejs npm node-typescript"),
		omit:     strings.Fields("eslint gyp libnode-dev webpack"),
		env: []string{
			"PATH=" + searchPath + ":" + runtimes.WorkspaceDir + "/node_modules/.bin",
			"NPM_CONFIG_PREFIX=" + installDir, "NODE_PATH=/usr/local/lib/node_modules",
		},
		buildEnv: []string{"NPM_CONFIG_PREFIX=/usr/local"},
	},
	{
		name: "gcc", languages: []string{"c", "cpp"},
		// Programs written for SandboxFusion can count on OpenSSL and on Boost's headers.
		packages: strings.Fields("g++ libc6-dev libssl-dev libboost-dev cmake pkgconf"),
		env:      []string{"PATH=" + searchPath, "LD_PRELOAD=/usr/local/lib/libsandpit-stdout.so"},
	},
	{
		name: "go", languages: []string{"go"},
		packages: strings.Fields("golang-go gcc libc6-dev"),
		env: []string{
			"PATH=" + searchPath,
			"GOCACHEPROG=/usr/local/libexec/layered-cache /var/cache/go-build " + cacheDir + "/go-build",
			"GOMODCACHE=" + cacheDir + "/go-mod", "GOBIN=" + installDir + "/bin",
			"GOFLAGS=-modcacherw", "GOTOOLCHAIN=local",
		},
		buildEnv: []string{"GOBIN=/usr/local/bin"},
	},
	{
		name: "rust", languages: []string{"rust"},
		packages: strings.Fields("rustc cargo gcc libc6-dev"),
		env:      []string{"PATH=" + searchPath, "CARGO_HOME=" + cacheDir + "/cargo", "CARGO_INSTALL_ROOT=" + installDir},
		buildEnv: []string{"CARGO_INSTALL_ROOT=/usr/local"},
	},
	{
		name: "java", languages: []string{"java"},
		// Programs written for SandboxFusion can count on javatuples and JUnit.
		packages: strings.Fields("default-jdk-headless maven libjavatuples-java junit5"),
		env:      []string{"PATH=" + searchPath, "JAVA_HOME=/usr/lib/jvm/default-java"},
	},
	{
		name: "r", languages: []string{"r"},
		packages: strings.Fields("r-base-core r-recommended"),
		omit:     strings.Fields("xdg-utils"),
		env:      []string{"PATH=" + searchPath, "R_LIBS_USER=" + installDir + "/lib/R"},
	},
	{
		name: "ruby", languages: []string{"ruby"},
		packages: strings.Fields("ruby ruby-bundler"),
		omit:     strings.Fields("fonts-lato libjs-jquery"),
		env: []string{
			"PATH=" + searchPath + ":" + installDir + "/gem/bin:/usr/local/gem/bin", "GEM_PATH=/usr/local/gem:", "GEM_HOME=" + installDir + "/gem",
			"RUBYOPT=-r/usr/local/lib/unbuffered.rb",
		},
		buildEnv: []string{"GEM_HOME=/usr/local/gem"},
	},
})

// Ref names the default image of a language, or is empty if there is none.
func Ref(language string) string {
	for _, r := range recipes {
		if slices.Contains(r.languages, language) {
			return r.ref()
		}
	}
	return ""
}

// Named gives the current image for a name such as sandpit/python, which names a recipe or a language and may
// have the current tag. It is empty for any other name.
func Named(name string) string {
	plain, ours := strings.CutPrefix(name, "sandpit/")
	for _, r := range recipes {
		if ours && (plain == r.name || slices.Contains(r.languages, plain) || name == r.ref()) {
			return r.ref()
		}
	}
	return ""
}

// BuildEnv gives the variables to lay over a default image's own while a template is built on it.
func BuildEnv(ref string) []string {
	if index := slices.Index(Refs(), ref); index >= 0 {
		return slices.Clone(recipes[index].buildEnv)
	}
	return nil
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
	for _, part := range append([]string{base.name, r.name}, r.includes...) {
		names, _ := fs.Glob(files, path.Join("recipes", part, "*")) // The pattern is well formed.
		for _, name := range names {
			content, _ := files.ReadFile(name) // Embedded files are always there.
			inputs = fmt.Appendf(inputs, "%q %q", name, content)
		}
	}
	sum := sha256.Sum256(inputs)
	return fmt.Sprintf("sandpit/%s:%x", r.name, sum[:6])
}
