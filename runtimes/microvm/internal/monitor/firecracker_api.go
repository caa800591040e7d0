package monitor

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"syscall"
	"time"

	"github.com/sandpit-run/sandpit/runtimes/microvm/vminit"
	"github.com/sandpit-run/sandpit/runtimes/poll"
)

// firecrackerBootArgs reset through the keyboard controller, which is all that Firecracker has of one.
const firecrackerBootArgs = commonBootArgs + " reboot=k i8042.noaux i8042.nomux i8042.dumbkbd " + vminit.VsockBootArg

// request is one PUT to Firecracker's API.
type request struct {
	path string
	body map[string]any
}

func requestsFor(machine Machine) []request {
	vcpus := machine.VCPUs
	if vcpus > 1 {
		vcpus += vcpus % 2 // The API asks for one, or an even number.
	}
	requests := []request{
		{"/machine-config", map[string]any{"vcpu_count": vcpus, "mem_size_mib": machine.MemoryMB, "smt": false}},
		{"/boot-source", map[string]any{"kernel_image_path": "/" + KernelFile, "initrd_path": "/" + InitramfsFile, "boot_args": firecrackerBootArgs}},
	}
	for i, name := range machine.Disks {
		id := fmt.Sprint("disk", i)
		// No disk is the root device: init mounts them, from the initramfs.
		requests = append(requests, request{"/drives/" + id, map[string]any{
			"drive_id": id, "path_on_host": "/" + name, "is_root_device": false, "is_read_only": true,
		}})
	}
	return append(requests,
		request{"/vsock", map[string]any{"guest_cid": 3, "uds_path": "/" + vsockSocket}},
		request{"/actions", map[string]any{"action_type": "InstanceStart"}})
}

func send(ctx context.Context, socket string, requests []request) error {
	conn, err := dialOnceListening(ctx, socket)
	if err != nil {
		return fmt.Errorf("wait for Firecracker's API: %w", err)
	}
	defer func() { _ = conn.Close() }()
	// There is only ever this connection, made before any code of the machine's has run.
	client := &http.Client{Transport: &http.Transport{
		MaxConnsPerHost: 1,
		DialContext:     func(context.Context, string, string) (net.Conn, error) { return conn, nil },
	}}
	for _, request := range requests {
		if err := request.put(ctx, client); err != nil {
			return fmt.Errorf("PUT %s to Firecracker: %w", request.path, err)
		}
	}
	return nil
}

func dialOnceListening(ctx context.Context, socket string) (conn net.Conn, err error) {
	err = poll.Every(ctx, 2*time.Millisecond, func() (done bool, err error) {
		if conn, err = net.Dial("unix", socket); errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.ECONNREFUSED) {
			return false, nil
		}
		return true, err
	})
	return conn, err
}

func (r request) put(ctx context.Context, client *http.Client) error {
	body, err := json.Marshal(r.body)
	if err != nil {
		return err
	}
	put, err := http.NewRequestWithContext(ctx, http.MethodPut, "http://localhost"+r.path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	put.Header.Set("Content-Type", "application/json")
	response, err := client.Do(put)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode == http.StatusNoContent {
		return nil
	}
	var refusal struct {
		Message string `json:"fault_message"`
	}
	_ = json.NewDecoder(io.LimitReader(response.Body, 4096)).Decode(&refusal) // The status is told either way.
	return fmt.Errorf("status %d: %q", response.StatusCode, refusal.Message)
}
