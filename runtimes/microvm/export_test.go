package microvm

import (
	"errors"
	"time"

	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/monitor"
)

// PretendInstalled has the runtime find these monitors, by name, and no others.
func (r *Runtime) PretendInstalled(monitors map[string]monitor.Monitor, probeTimeout time.Duration) {
	r.probeTimeout = probeTimeout
	r.find = func(name string) (driver, error) {
		if monitors[name] == nil {
			return driver{}, errors.New("not installed")
		}
		return driver{monitor: monitors[name], Description: descriptions[name]}, nil
	}
}
