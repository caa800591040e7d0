package runtimes

import (
	"fmt"
	"os"
	"runtime"
	"strings"
)

// LocalHost describes the Linux machine that this process runs on.
func LocalHost() (Host, error) {
	// The boot id is the same in every container on the machine.
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return Host{}, fmt.Errorf("identify this machine: %w", err)
	}
	var kilobytes int
	memory, err := os.ReadFile("/proc/meminfo")
	if err == nil {
		_, err = fmt.Sscanf(string(memory), "MemTotal: %d", &kilobytes)
	}
	if err != nil {
		return Host{}, fmt.Errorf("read this machine's memory size: %w", err)
	}
	return Host{ID: strings.TrimSpace(string(id)), MemoryMB: kilobytes >> 10, CPUs: runtime.NumCPU(), Local: true}, nil
}
