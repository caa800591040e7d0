package caches

import (
	"fmt"

	"github.com/sandpit-run/sandpit/deploy/test/localregistry"
)

// project prints "hello from inner", by way of a dependency that has one of its own.
type project struct {
	registryPath string
	files        map[string]string
	// manifest and lock can each fill a cache alone.
	manifest, lock string
	// build uses the lock file, and resolve does without.
	build, resolve string
	// missing asks for a package that the cache lacks, which the tool reports as missingError.
	missing, missingError string
}

type (
	pkg   = localregistry.Package
	texts = map[string]string
)

var projects = map[string]func(*localregistry.Registry) project{"npm": npmProject, "pip": pipProject, "cargo": cargoProject, "go": goProject}

func npmProject(registry *localregistry.Registry) project {
	inner := registry.AddNPM(pkg{Name: "inner", Version: "1.0.0", Files: texts{"index.js": `module.exports = "inner"`}})
	outer := registry.AddNPM(pkg{Name: "outer", Version: "1.0.0", Requires: texts{"inner": "1.0.0"},
		Files: texts{"index.js": `console.log("hello from " + require("inner"))`}})
	const manifest = `{"name": "app", "dependencies": {"outer": "^1.0.0"}}`
	return project{
		registryPath: localregistry.NPMPath, manifest: "package.json", lock: "package-lock.json",
		files: texts{
			"package.json": manifest,
			"package-lock.json": fmt.Sprintf(`{"name": "app", "lockfileVersion": 3, "packages": {"": %s,
				"node_modules/inner": {"version": "1.0.0", "integrity": %q},
				"node_modules/outer": {"version": "1.0.0", "integrity": %q, "dependencies": {"inner": "1.0.0"}}}}`, manifest, inner, outer),
		},
		build:   `npm ci && node -e 'require("outer")'`,
		resolve: `rm package-lock.json && npm install && node -e 'require("outer")'`,
		missing: "npm install absent", missingError: "ENOTCACHED",
	}
}

func pipProject(registry *localregistry.Registry) project {
	registry.AddWheel(pkg{Name: "inner", Version: "1.0", Files: texts{"inner.py": `NAME = "inner"`}})
	registry.AddWheel(pkg{Name: "outer", Version: "1.0", Requires: texts{"inner": "1.0"},
		Files: texts{"outer.py": `import inner; print("hello from", inner.NAME)`}})
	return project{
		registryPath: localregistry.PipPath, manifest: "pyproject.toml", lock: "requirements.txt",
		files: texts{
			"requirements.txt": "outer==1.0\n",
			"pyproject.toml":   "[project]\nname = 'app'\n[project.optional-dependencies]\none = ['outer']\nall = ['app[one]']\n",
		},
		build:   "pip install -r requirements.txt && python3 -c 'import outer'",
		resolve: "pip install outer && python3 -c 'import outer'",
		missing: "pip install absent", missingError: "No matching distribution found for absent",
	}
}

func cargoProject(registry *localregistry.Registry) project {
	inner := registry.AddCrate(pkg{Name: "inner", Version: "1.0.0", Files: texts{"src/lib.rs": `pub const NAME: &str = "inner";`}})
	outer := registry.AddCrate(pkg{Name: "outer", Version: "1.0.0", Requires: texts{"inner": "1.0.0"},
		Files: texts{"src/lib.rs": `pub fn greet() { println!("hello from {}", inner::NAME) }`}})
	// This is how a lock file names the default registry, whichever one replaces it. Nothing dials it.
	const locked = "[[package]]\nname = %q\nversion = \"1.0.0\"\nsource = \"registry+https://github.com/rust-lang/crates.io-index\"\nchecksum = %q\n"
	return project{
		registryPath: localregistry.CargoPath, manifest: "Cargo.toml", lock: "Cargo.lock",
		files: texts{
			"Cargo.toml": "[package]\nname = \"app\"\nversion = \"0.1.0\"\nedition = \"2021\"\n[dependencies]\nouter = \"1\"\n",
			"Cargo.lock": "version = 3\n[[package]]\nname = \"app\"\nversion = \"0.1.0\"\ndependencies = [\"outer\"]\n" +
				fmt.Sprintf(locked, "inner", inner) + fmt.Sprintf(locked, "outer", outer) + "dependencies = [\"inner\"]\n",
			"src/main.rs": "fn main() { outer::greet() }",
		},
		build:   "cargo build && target/debug/app",
		resolve: "rm Cargo.lock && cargo run",
		missing: `echo 'absent = "1"' >>Cargo.toml && cargo build`, missingError: "no matching package named `absent`",
	}
}

func goProject(registry *localregistry.Registry) project {
	inner := registry.AddModule(pkg{Name: "modules.test/Inner", Version: "v1.0.0", Files: texts{"inner.go": `package inner; const Name = "inner"`}})
	outer := registry.AddModule(pkg{Name: "modules.test/outer", Version: "v1.0.0", Requires: texts{"modules.test/Inner": "v1.0.0"},
		Files: texts{"outer.go": `package outer; import "modules.test/Inner"; func Greet() { println("hello from", inner.Name) }`}})
	return project{
		registryPath: localregistry.GoPath, manifest: "go.mod", lock: "go.sum",
		files: texts{
			"go.mod":  "module app\n\ngo 1.21\n\nrequire modules.test/outer v1.0.0\n\nrequire modules.test/Inner v1.0.0 // indirect\n",
			"go.sum":  inner + outer,
			"main.go": `package main; import "modules.test/outer"; func main() { outer.Greet() }`,
		},
		build:   "go build && ./app",
		resolve: "rm go.sum && go mod tidy && go run .",
		missing: "go get modules.test/absent@v1.0.0", missingError: "no such file or directory",
	}
}
