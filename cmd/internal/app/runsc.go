package app

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// findRunsc gives the absolute path of gVisor's program: the one that is named, or else the first that is found, or "".
// A named one is checked only when gVisor is opened, as a janitor has the same settings and no need of it.
func (s BackendSettings) findRunsc() (string, error) {
	if s.Runsc != "" {
		return filepath.Abs(s.Runsc)
	}
	// deploy/setup.sh installs to the last, which cron and sudo may leave out of PATH.
	places := []string{"runsc", "/usr/local/bin/runsc"}
	if program, err := os.Executable(); err == nil {
		places = slices.Insert(places, 0, filepath.Join(filepath.Dir(program), "runsc"))
	}
	for _, place := range places {
		if path, err := exec.LookPath(place); err == nil {
			return path, nil
		}
	}
	return "", nil
}

// checkRunsc refuses a named runsc that is not a program.
func (b *backends) checkRunsc() error {
	if b.docker.Runsc == "" || b.docker.RunscOnlyFound || b.docker.NoCells {
		return nil
	}
	if _, err := exec.LookPath(b.docker.Runsc); err != nil {
		return fmt.Errorf("SANDPIT_RUNSC: %w", err)
	}
	return nil
}

// howToGetGVisor is the next step for a host that has none.
func (b *backends) howToGetGVisor() string {
	if b.docker.NoCells {
		return "with SANDPIT_CELLS=off it must be registered with Docker, as deploy/setup.sh gvisor does"
	}
	return "install it with deploy/setup.sh, or name it in SANDPIT_RUNSC"
}

type runscPlatform string

// UnmarshalText takes a platform's name in any letter case.
func (p *runscPlatform) UnmarshalText(text []byte) error {
	known := []string{"systrap", "ptrace", "kvm"}
	*p = runscPlatform(strings.ToLower(string(text)))
	if !slices.Contains(known, string(*p)) {
		return fmt.Errorf("must be one of %s, not %q", strings.Join(known, ", "), text)
	}
	return nil
}
