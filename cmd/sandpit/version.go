package main

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/sandpit-run/sandpit/cmd/internal/app"
)

// version is set by the Makefile.
var version string

// buildVersion returns the version from the Makefile, or else the one that `go install` records.
func buildVersion() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "dev"
}

type versionCommand struct{}

func (*versionCommand) Help() string { return "Examples:\n\n\tsandpit version" }

func (*versionCommand) Run(p *app.Process) error {
	return p.Println(fmt.Sprintf("sandpit %s (%s, %s/%s)", p.Version, runtime.Version(), runtime.GOOS, runtime.GOARCH))
}
