package images

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
)

const rootMode = "--mode=root"

// mmdebstrapCommand gives the command line that runs mmdebstrap with the rights it needs.
// Its hooks find the command's output as descriptor 3, which has to be opened behind sudo.
func mmdebstrapCommand(ctx context.Context) ([]string, error) {
	program, err := exec.LookPath("mmdebstrap")
	if err != nil {
		return nil, errors.New("mmdebstrap is not installed: run `sudo apt-get install mmdebstrap`, " +
			"or name an image for the language in the config file")
	}
	run := []string{"/bin/sh", "-c", `exec "$0" "$@" 3>&1 >&2`, program}
	switch {
	case os.Geteuid() == 0:
		return append(run, rootMode), nil
	case exec.CommandContext(ctx, program, "--unshare-helper", "true").Run() == nil:
		return append(run, "--mode=unshare"), nil
	case exec.CommandContext(ctx, "sudo", "-n", "true").Run() == nil:
		return slices.Concat([]string{"sudo", "-n", "--preserve-env=http_proxy,https_proxy,no_proxy"}, run, []string{rootMode}), nil
	}
	return nil, errors.New("mmdebstrap needs root or user namespaces: run `sudo sandpit images` once, " +
		"or `sudo apt-get install uidmap`")
}

// aptSources lists the Debian archives to use. With none, as on Ubuntu, mmdebstrap uses Debian's own.
func aptSources(ctx context.Context, mirror string) []string {
	if mirror != "" {
		return []string{"deb " + mirror + " " + suite + " main"}
	}
	var sources []string
	for _, archive := range []struct{ label, suite string }{{"Debian", suite}, {"Debian-Security", suite + "-security"}} {
		out, _ := exec.CommandContext(ctx, "apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: "+archive.label).Output()
		addresses := strings.Fields(string(out))
		if len(addresses) == 0 {
			break
		}
		sources = append(sources, "deb "+addresses[0]+" "+archive.suite+" main")
	}
	return sources
}

var aptAccessSetting = regexp.MustCompile(`(?im)^Acquire::(https?::(Proxy|CaInfo)\S*|Check-Date|Check-Valid-Until|ForceIPv[46]) .*;$`)

// aptSettings gives the part of the host's apt configuration that says how to reach an archive.
func aptSettings(ctx context.Context) string {
	out, _ := exec.CommandContext(ctx, "apt-config", "dump").Output()
	return strings.Join(aptAccessSetting.FindAllString(string(out), -1), "\n") + "\n"
}
