//go:build linux

package agent

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
	"github.com/sandpit-run/sandpit/runtimes/guest/tree"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// account is whom programs run as.
type account guest.Account

// chooseAccount fails only for what the job has asked.
func chooseAccount(setup wire.Setup) (account, error) {
	switch {
	case setup.User == "":
		return account{UID: runtimes.UID, GID: runtimes.UID, Name: guest.UserName, Home: runtimes.HomeDir}, nil
	case setup.Kernel == wire.Unconfined:
		return account{}, fmt.Errorf("the native runtime cannot run a program as %.100q, but only as the worker's own user", setup.User)
	}
	found, err := lookUp(setup.User)
	if err != nil {
		return found, err
	}
	// With no user namespace, root owns the kernel's files, and with them the sandbox's limits.
	if setup.Kernel == wire.Linux && !setup.Cell && (found.UID == 0 || found.GID == 0 || slices.Contains(found.Groups, 0)) {
		return found, fmt.Errorf("%.100q is root or in root's group, which is safe only in a cell of the docker or gvisor runtime", setup.User)
	}
	return found.withUsableHome(setup.WritableRoot), nil
}

func (u account) withUsableHome(writableRoot bool) account {
	var home unix.Stat_t
	if !writableRoot || !filepath.IsAbs(u.Home) || unix.Stat(u.Home+"/", &home) != nil || int(home.Uid) != u.UID {
		u.Home = runtimes.HomeDir
	}
	return u
}

// accountOf finds the user that a request names. It looks each time, as programs can add users.
func (a *agent) accountOf(name string) (account, error) {
	usual := a.children.user
	if name == "" || name == a.setup.User || (name == usual.Name && !strings.Contains(a.setup.User, ":")) {
		return usual, nil
	}
	if !a.setup.Live || !a.setup.WritableRoot {
		return usual, &runtimes.UserError{Problem: fmt.Sprintf("only a live sandbox with a writable root can act as %.100q, beside its own user %s", name, usual.Name)}
	}
	found, err := lookUp(name)
	if err != nil {
		return usual, &runtimes.UserError{Problem: err.Error()}
	}
	return found.withUsableHome(true), nil
}

// owners names the users and groups of files.
type owners struct{ users, groups map[int]string }

func readOwners() (o owners) {
	o.users, o.groups = guest.Names(readAccounts("/etc/passwd"), readAccounts("/etc/group"))
	return o
}

func nameOr(name string, id uint32) string {
	if name == "" || len(name) > wire.MaxOwnerBytes || !utf8.ValidString(name) {
		return strconv.FormatUint(uint64(id), 10)
	}
	return name
}

func lookUp(user string) (account, error) {
	found, err := guest.LookUp(user, readAccounts("/etc/passwd"), readAccounts("/etc/group"))
	return account(found), err
}

// readAccounts gives nothing for what is no regular file. The image is hostile, so it neither waits nor reads without end.
func readAccounts(path string) string {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return ""
	}
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return ""
	}
	defer func() { _ = file.Close() }()
	content, _ := io.ReadAll(io.LimitReader(file, min(info.Size(), guest.MaxAccountsBytes)))
	return string(content)
}

func (u account) owner() tree.Owner { return tree.Owner{UID: u.UID, GID: u.GID} }

func (u account) credential() *syscall.Credential {
	return &syscall.Credential{Uid: uint32(u.UID), Gid: uint32(u.GID), Groups: u.Groups}
}

// addTo adds the variables that the worker has left to the guest.
func (u account) addTo(env []string) []string {
	for _, entry := range []string{"HOME=" + u.Home, "USER=" + u.Name} {
		name, _, _ := strings.Cut(entry, "=")
		if !slices.ContainsFunc(env, isVariable(name)) {
			env = append(env, entry)
		}
	}
	return env
}

func isVariable(name string) func(entry string) bool {
	return func(entry string) bool { return strings.HasPrefix(entry, name+"=") }
}
