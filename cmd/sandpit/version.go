package main

import (
	"fmt"
	"runtime"
	"runtime/debug"
)

// version is set by the Makefile.
var version string

// buildVersion falls back on what `go install` records.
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

func (*versionCommand) Run(console *console) error {
	return console.println(fmt.Sprintf("sandpit %s (%s, %s/%s)", buildVersion(), runtime.Version(), runtime.GOOS, runtime.GOARCH))
}
