package main

import (
	"errors"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"strings"

	"github.com/sandpit-run/sandpit/deploy/devstack/ondemand"
)

// dirSettings say where the embedded stack lives.
type dirSettings struct {
	Dir string `env:"SANDPIT_DIR" placeholder:"FOLDER" help:"Where the embedded NATS and Postgres keep their data; by default sandpit in XDG_DATA_HOME, or in ~/.local/share."`
}

// dataDir holds the embedded stack's data, and what tells other commands that it is running.
type dataDir string

func (s dirSettings) dataDir() (dataDir, error) {
	path := s.Dir
	if data := os.Getenv("XDG_DATA_HOME"); path == "" && filepath.IsAbs(data) {
		path = filepath.Join(data, "sandpit")
	}
	if path == "" {
		home := os.Getenv("HOME")
		if account, err := user.Current(); home == "" && err == nil {
			home = account.HomeDir
		}
		if home == "" {
			return "", errors.New("there is no home folder to keep the data in: set SANDPIT_DIR")
		}
		path = filepath.Join(home, ".local", "share", "sandpit")
	}
	path, err := filepath.Abs(path)
	if err == nil {
		err = os.MkdirAll(path, 0o700)
	}
	if err != nil {
		return "", fmt.Errorf("the data directory: %w; choose another with --dir or SANDPIT_DIR", err)
	}
	return dataDir(path), nil
}

func (d dataDir) path(name string) string { return filepath.Join(string(d), name) }

func (d dataDir) servers() ondemand.Service { return ondemand.Service(d.path("run/servers")) }
func (d dataDir) worker() ondemand.Service  { return ondemand.Service(d.path("run/worker")) }

// noteWorkerRuntime comes before the worker lets its users in.
func (d dataDir) noteWorkerRuntime(name string) error {
	return os.WriteFile(d.path("run/worker.runtime"), []byte(name), 0o600)
}

// workerRuntime is the default runtime of the worker that is running.
func (d dataDir) workerRuntime() (string, error) {
	name, err := os.ReadFile(d.path("run/worker.runtime"))
	return string(name), err
}

// writeEnv makes the file appear whole, as others wait for it.
func (d dataDir) writeEnv(lines []string) error {
	file, err := os.CreateTemp(string(d), ".env-")
	if err != nil {
		return err
	}
	_, err = file.WriteString(strings.Join(lines, "\n") + "\n")
	if err = errors.Join(err, file.Close()); err != nil {
		return errors.Join(err, os.Remove(file.Name()))
	}
	return os.Rename(file.Name(), d.path("env"))
}

// removeEnv keeps the file of an earlier run from being taken for a sign of this one.
func (d dataDir) removeEnv() error {
	if err := os.Remove(d.path("env")); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}

func (d dataDir) readEnv() (map[string]string, error) {
	text, err := os.ReadFile(d.path("env"))
	values := map[string]string{}
	for line := range strings.Lines(string(text)) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		values[name] = value
	}
	return values, err
}
