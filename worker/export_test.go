package worker

import (
	"time"

	"github.com/sandpit-run/sandpit/worker/internal/capacity"
)

// OnIdleCPUs has the worker see its CPUs as idle, which those of a machine that runs tests never are.
func (c Config) OnIdleCPUs() Config {
	c.readCPU = func() (capacity.CPUTime, error) {
		ticks := time.Now().UnixMilli()
		return capacity.CPUTime{Idle: ticks, Total: ticks, CPUs: 1}, nil
	}
	return c
}
