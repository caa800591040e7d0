package devstack

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
)

// installPatterns are where distributions put the server's programs, which are seldom on PATH.
var installPatterns = []string{"/usr/lib/postgresql/*/bin", "/usr/pgsql-*/bin", "/usr/libexec/postgresql*"}

var firstNumber = regexp.MustCompile(`\d+`)

// hostLauncher runs the system's binaries.
type hostLauncher struct {
	bin   string
	owner account
}

func (hostLauncher) root() string { return inheritedDir }

func (h hostLauncher) initdb(args []string) *exec.Cmd { return h.command("initdb", args) }

func (h hostLauncher) server(port int, args []string) *exec.Cmd {
	return h.command("postgres", append(args, "-h", loopback, "-p", strconv.Itoa(port)))
}

func (h hostLauncher) command(program string, args []string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(h.bin, program), args...)
	cmd.Env = []string{"PATH=/usr/bin:/bin", "LC_ALL=C", "TZ=UTC"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGINT}
	if h.owner.uid != os.Geteuid() {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: uint32(h.owner.uid), Gid: uint32(h.owner.gid)}
	}
	return cmd
}

// chooseLauncher prefers the system's binaries, of the cluster's own major version if there is a cluster already.
func chooseLauncher(ctx context.Context, cfg Config, dir stateDir) (launcher, error) {
	saved, err := os.ReadFile(dir.path("data/PG_VERSION"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	major := strings.TrimSpace(string(saved))
	owner, err := serverAccount()
	if err != nil {
		return nil, err
	}
	if err := owner.chown(dir); err != nil {
		return nil, err
	}
	if cfg.PostgresImage == "" {
		if bin := findBinaries(ctx, major); bin != "" {
			return hostLauncher{bin: bin, owner: owner}, nil
		}
	}
	return newContainerLauncher(ctx, cfg, dir, owner, major)
}

// findBinaries gives the directory with that major version, or with the newest if major is empty.
func findBinaries(ctx context.Context, major string) string {
	installed := map[int]string{}
	if path, err := exec.LookPath("initdb"); err == nil {
		version, _ := exec.CommandContext(ctx, path, "--version").Output() // a broken one has no version
		if path, err = filepath.EvalSymlinks(path); err == nil {
			installed[majorIn(string(version))] = filepath.Dir(path)
		}
	}
	for _, pattern := range installPatterns {
		paths, _ := filepath.Glob(pattern + "/initdb") // the patterns are well formed
		for _, path := range paths {
			installed[majorIn(path)] = filepath.Dir(path)
		}
	}
	delete(installed, 0)
	wanted := majorIn(major)
	if major == "" {
		for version := range installed {
			wanted = max(wanted, version)
		}
	}
	return installed[wanted]
}

func majorIn(text string) int {
	major, _ := strconv.Atoi(firstNumber.FindString(text)) // 0 stands for none
	return major
}

// account is the user that Postgres runs as.
type account struct{ uid, gid int }

// serverAccount returns our own account, unless we are root, as which Postgres refuses to run.
func serverAccount() (account, error) {
	if os.Geteuid() != 0 {
		return account{os.Geteuid(), os.Getegid()}, nil
	}
	found, err := user.Lookup("postgres")
	if err != nil {
		if found, err = user.Lookup("nobody"); err != nil {
			return account{}, errors.New("it cannot run as root, and there is no user postgres or nobody; add one")
		}
	}
	uid, uidErr := strconv.Atoi(found.Uid)
	gid, gidErr := strconv.Atoi(found.Gid)
	return account{uid, gid}, errors.Join(uidErr, gidErr)
}

// chown gives dir to the account. The directory itself changes owner last, and so marks the work as done.
func (a account) chown(dir stateDir) error {
	info, err := os.Stat(string(dir))
	if err != nil {
		return err
	}
	if int(info.Sys().(*syscall.Stat_t).Uid) == a.uid {
		return os.Lchown(dir.path("password"), a.uid, -1) // We may have just made it anew.
	}
	err = filepath.WalkDir(string(dir), func(path string, _ fs.DirEntry, err error) error {
		if err != nil || path == string(dir) {
			return err
		}
		return os.Lchown(path, a.uid, a.gid)
	})
	if err == nil {
		err = os.Chown(string(dir), a.uid, a.gid)
	}
	if err != nil {
		return fmt.Errorf("hand its files to uid %d: %w", a.uid, err)
	}
	return nil
}
