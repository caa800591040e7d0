package devstack

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

const (
	loopback = "127.0.0.1"
	userName = "sandpit"
	// portTries covers another program taking a port between our choosing it and a server binding it.
	portTries = 5
)

var errPortTaken = errors.New("its port is taken")

// stateDir is one server's private directory: its password, its last port and its data.
type stateDir string

func openStateDir(parent, name string) (stateDir, error) {
	path, err := filepath.Abs(filepath.Join(parent, name))
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(path, 0o700); err != nil {
		return "", err
	}
	// A directory restored from a backup may have come back with a wider mode.
	return stateDir(path), os.Chmod(path, 0o700)
}

func (d stateDir) path(name string) string { return filepath.Join(string(d), name) }

// password is made on first use.
func (d stateDir) password() (string, error) {
	saved, err := os.ReadFile(d.path("password"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", err
	}
	if password := strings.TrimSpace(string(saved)); password != "" {
		return password, nil
	}
	password := rand.Text()
	file, err := os.OpenFile(d.path("password"), os.O_CREATE|os.O_WRONLY|os.O_TRUNC|os.O_SYNC, 0o600)
	if err != nil {
		return "", err
	}
	_, err = file.WriteString(password + "\n")
	return password, errors.Join(err, file.Close())
}

// listen calls start with the port of the last run, so that clients find a restarted server, or else a free one.
func (d stateDir) listen(start func(port int) error) error {
	saved, _ := os.ReadFile(d.path("port")) // without one, any port will do
	wanted, _ := strconv.Atoi(string(saved))
	for range portTries {
		port, err := freePort(wanted)
		if err != nil {
			return err
		}
		if err = start(port); err == nil {
			_ = os.WriteFile(d.path("port"), []byte(strconv.Itoa(port)), 0o600) // only a preference
		}
		if !errors.Is(err, errPortTaken) {
			return err
		}
		wanted = 0
	}
	return fmt.Errorf("%w, %d times over", errPortTaken, portTries)
}

func freePort(wanted int) (int, error) {
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.ParseIP(loopback), Port: wanted})
	if err != nil {
		if wanted != 0 {
			return freePort(0)
		}
		return 0, err
	}
	return listener.Addr().(*net.TCPAddr).Port, listener.Close()
}
