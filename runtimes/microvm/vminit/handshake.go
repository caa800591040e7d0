// Package vminit is the first code that a virtual machine runs. It sets the machine up as Docker
// sets up a container, so the guest that takes over needs to know nothing of machines.
//
// Before the guest's own protocol, three lines of JSON cross the stream: init says that the kernel
// has booted, the host sends a Plan, and init says that it has carried that out, or why not.
package vminit

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"
)

const (
	// Path is the guest's name in the initramfs, which tells it that it is init.
	Path = "/sandpit-init"
	// ModulesDir holds the drivers, to be loaded in the order of their names.
	ModulesDir = "/modules"
	// VsockBootArg has init connect to VsockPort on the host, instead of opening the virtio port.
	VsockBootArg  = vsockVariable + "=1"
	vsockVariable = "SANDPIT_VSOCK"
	VsockPort     = 1024
	// LabelOffset is where an ext4 disk has its label of 16 bytes.
	LabelOffset = 1024 + 120

	maxReportBytes = 4 << 10
	maxPlanBytes   = 1 << 20
)

// Plan is how to set a machine up.
type Plan struct {
	Now      time.Time
	Hostname string
	// RootLabel names the root disk.
	RootLabel string
	// Mounts are made in order.
	Mounts []Mount
	// MemoryBytes, CPUs and Pids limit the guest and its programs together.
	MemoryBytes int64
	CPUs        float64
	Pids        int64
}

// Mount is the read-only disk with a label, or else a tmpfs with options.
type Mount struct {
	Target, Label, Options string
}

type report struct {
	Problem string `json:",omitempty"`
}

// AwaitBoot returns once a machine's init runs.
func AwaitBoot(stream io.Reader) error { return awaitReport(stream) }

// SetUp has a booted machine carry out the plan. After that, the stream is the guest's.
func SetUp(stream io.ReadWriter, plan Plan) error {
	if err := writeLine(stream, plan); err != nil {
		return err
	}
	return awaitReport(stream)
}

func awaitReport(stream io.Reader) error {
	var report report
	// It reads a byte at a time, because the guest's first bytes may follow at once.
	if err := readLine(stream, 1, maxReportBytes, &report); err != nil {
		return err
	}
	if report.Problem != "" {
		return fmt.Errorf("init says %q", report.Problem)
	}
	return nil
}

func writeLine(stream io.Writer, message any) error { return json.NewEncoder(stream).Encode(message) }

func readLine(stream io.Reader, step, limit int, message any) error {
	var line []byte
	for buffer := make([]byte, step); len(line) == 0 || line[len(line)-1] != '\n'; {
		if len(line) >= limit {
			return errors.New("the other end sent an overlong line")
		}
		count, err := io.ReadAtLeast(stream, buffer, 1)
		if err != nil {
			return err
		}
		line = append(line, buffer[:count]...)
	}
	return json.Unmarshal(line, message)
}
