package monitor

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"syscall"
	"testing"
)

// TestMain lets the test program stand in for other processes, by the name that it is started under.
func TestMain(m *testing.M) {
	roles := map[string]func() error{"jailer": standInJailer, "worker": standInWorker}
	if role := roles[filepath.Base(os.Args[0])]; role != nil {
		fmt.Fprintln(os.Stderr, role())
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// recorded is a request as it crossed the API's socket.
type recorded struct {
	Method string         `json:"method"`
	Path   string         `json:"path"`
	Body   map[string]any `json:"body"`
}

// standInJailer does to itself what the jailer's manual describes, then serves the API as a
// Firecracker would. The name of the Firecracker program says how to misbehave.
func standInJailer() error {
	flags := flag.NewFlagSet("jailer", flag.ExitOnError)
	id, program, base := flags.String("id", "", ""), flags.String("exec-file", "", ""), flags.String("chroot-base-dir", "", "")
	uid, gid := flags.Int("uid", 0, ""), flags.Int("gid", 0, "")
	flags.String("resource-limit", "", "")
	_ = flags.Parse(os.Args[1:])
	passedOn := flag.NewFlagSet("firecracker", flag.ExitOnError)
	socket := passedOn.String("api-sock", "", "")
	passedOn.String("level", "", "")
	_ = passedOn.Parse(flags.Args())

	fault := filepath.Base(*program)
	if fault == "crashes" {
		return errors.New("cannot open /dev/kvm")
	}
	root := filepath.Join(*base, fault, *id, "root")
	if err := errors.Join(os.Chown(root, *uid, *gid), syscall.Chroot(root), os.Chdir("/"), syscall.Setgid(*gid), syscall.Setuid(*uid)); err != nil {
		return err
	}
	listener, err := net.Listen("unix", *socket)
	if err != nil {
		return err
	}
	return http.Serve(listener, &standInAPI{fault: fault})
}

type standInAPI struct {
	fault, vsock string
	requests     []recorded
}

func (s *standInAPI) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := s.take(r); err != nil {
		w.WriteHeader(http.StatusBadRequest)
		_ = json.NewEncoder(w).Encode(map[string]string{"fault_message": err.Error()})
		return
	}
	w.WriteHeader(http.StatusNoContent)
}

func (s *standInAPI) take(r *http.Request) error {
	request := recorded{Method: r.Method, Path: r.URL.Path}
	if err := json.NewDecoder(r.Body).Decode(&request.Body); err != nil {
		return err
	}
	s.requests = append(s.requests, request)
	for _, field := range []string{"kernel_image_path", "initrd_path", "path_on_host"} {
		if path, named := request.Body[field].(string); named {
			if _, err := os.ReadFile(path); err != nil {
				return err
			}
		}
	}
	switch {
	case request.Path == "/vsock" && s.fault == "refuses":
		return errors.New("no vsock today")
	case request.Path == "/vsock":
		s.vsock, _ = request.Body["uds_path"].(string)
	case request.Path == "/actions" && s.fault != "hangs":
		return s.connectAsGuest()
	}
	return nil
}

// connectAsGuest tells the host what the API was sent, and then echoes. It outlives the stream, as a subverted machine might.
func (s *standInAPI) connectAsGuest() error {
	stream, err := net.Dial("unix", s.vsock+"_1024")
	if err != nil {
		return err
	}
	go func() {
		_ = json.NewEncoder(stream).Encode(s.requests)
		_, _ = io.Copy(stream, stream)
	}()
	return nil
}
