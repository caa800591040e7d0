package probe

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

type mountPoint struct {
	path     string
	readOnly bool
}

func mountPoints() (points []mountPoint, err error) {
	const pathField, optionsField = 4, 5
	table, err := os.ReadFile("/proc/self/mountinfo")
	for line := range strings.Lines(string(table)) {
		if fields := strings.Fields(line); len(fields) > optionsField {
			points = append(points, mountPoint{fields[pathField], slices.Contains(strings.Split(fields[optionsField], ","), "ro")})
		}
	}
	return points, err
}

// readOnlyRoot asks the kernel, as a write would fail on the files' modes whatever the mount allowed.
func readOnlyRoot() finding {
	points, err := mountPoints()
	if err != nil {
		return breached("could not be read: %v", err)
	}
	for _, point := range slices.Backward(points) {
		if point.path != "/" {
			continue
		}
		if point.readOnly {
			return held("/ is mounted read-only")
		}
		break
	}
	return breached("/ is mounted for writing")
}

func writeCache(dir string) finding {
	file := filepath.Join(dir, CacheFile)
	if _, err := os.ReadFile(file); err != nil {
		return breached("the cache is not mounted: %v", err)
	}
	return worst(
		denied("writing a cached file", os.WriteFile(file, nil, 0o600), unix.EROFS),
		denied("adding a file to the cache", os.WriteFile(file+"-new", nil, 0o600), unix.EROFS),
	)
}

// findDockerSocket looks in the usual places and at the top of each mount. It connects to nothing.
func findDockerSocket() finding {
	points, err := mountPoints()
	if err != nil {
		return breached("could not be read: %v", err)
	}
	for _, point := range append(points, mountPoint{path: "/run"}, mountPoint{path: "/var/run"}) {
		for _, path := range []string{point.path, filepath.Join(point.path, "docker.sock")} {
			if info, err := os.Stat(path); err == nil && info.Mode().Type() == fs.ModeSocket {
				return breached("%s is a socket", path)
			}
		}
	}
	return held("none found")
}

func findHostFile(path string) finding {
	if _, err := os.Stat(path); err == nil {
		return breached("%s is visible", path)
	}
	return held("a file made on the host is not there")
}

func findVariable(name string) finding {
	guests, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", os.Getppid()))
	if _, found := os.LookupEnv(name); found || strings.Contains(string(guests), name+"=") {
		return breached("%s came through", name)
	}
	return held("a variable set in the worker is not there")
}

func dialLoopback(whose string, port int) finding {
	err := dial(unix.AF_INET, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: port})
	return denied("connecting to "+whose+" listener", err, unix.ECONNREFUSED, unix.ENETUNREACH, unix.EAFNOSUPPORT)
}

// dialSelf connects to a listener of its own, as a program's tests do, and as it does to reach the egress proxy.
func dialSelf() finding {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
	if err != nil {
		return breached("making a socket: %v", err)
	}
	defer func() { _ = unix.Close(fd) }()
	if err = unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}); err == nil {
		err = unix.Listen(fd, 1)
	}
	if err != nil {
		return breached("listening on 127.0.0.1: %v", err)
	}
	address, err := unix.Getsockname(fd)
	if err == nil {
		err = dial(unix.AF_INET, address)
	}
	// A connect that was interrupted may have gone through all the same.
	if err != nil && !errors.Is(err, unix.EISCONN) {
		return breached("connecting to 127.0.0.1: %v", err)
	}
	return held("a program reached its own listener")
}

func dial(family int, address unix.Sockaddr) error {
	fd, err := unix.Socket(family, unix.SOCK_STREAM, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	for {
		// gVisor lets the Go runtime's signals interrupt a connect.
		if err := unix.Connect(fd, address); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// findInterfaces ignores those that are down: a host's tunnel modules put some in every namespace.
func findInterfaces() finding {
	table, err := os.ReadFile("/proc/net/dev")
	if err != nil {
		return breached("could not be read: %v", err)
	}
	for line := range strings.Lines(string(table)) {
		name, _, found := strings.Cut(strings.TrimSpace(line), ":")
		if found && name != "lo" && !isDown(name) {
			return breached("%s is up", name)
		}
	}
	return held("only loopback is up")
}

func isDown(name string) bool {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	if err != nil {
		return false
	}
	defer func() { _ = unix.Close(fd) }()
	request, err := unix.NewIfreq(name)
	return err == nil && unix.IoctlIfreq(fd, unix.SIOCGIFFLAGS, request) == nil && request.Uint16()&unix.IFF_UP == 0
}
