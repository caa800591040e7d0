package images

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// tarRecordBytes is how much tar writes at a time, and so the most padding that follows its end mark.
const tarRecordBytes = 1 << 20

// bootstrap is one run of mmdebstrap.
type bootstrap struct {
	recipe recipe
	mirror string
	// stage is the folder from stageRecipe.
	stage string
	// downloads holds packages that need not be fetched again, and receives the new ones.
	downloads string
	report    func(stage string)
}

// stageRecipe writes the embedded files to a new folder, which the caller removes.
// All may read it, as mmdebstrap is another user inside its namespace.
func stageRecipe(r recipe) (dir string, err error) {
	if dir, err = os.MkdirTemp("", "sandpit-recipe-"); err != nil {
		return "", err
	}
	// apt does not fetch what an installed package provides.
	status := "Package: omitted\nStatus: install ok installed\nArchitecture: all\nMulti-Arch: foreign\nVersion: 1\nProvides: " +
		strings.Join(slices.Concat(base.omit, r.omit), " (= 99:0), ") + " (= 99:0)\n"
	if err := errors.Join(os.CopyFS(dir, files), os.WriteFile(filepath.Join(dir, "status"), []byte(status), 0o600)); err != nil {
		return dir, err
	}
	return dir, filepath.WalkDir(dir, func(name string, _ fs.DirEntry, err error) error {
		return errors.Join(err, os.Chmod(name, 0o755))
	})
}

func (b bootstrap) arguments(ctx context.Context, settings string, asRoot bool) []string {
	const archives = "/var/cache/apt/archives"
	linkDownloads := "sync-in " + quote(b.downloads) + " " + archives
	if asRoot { // Only root can read the downloads itself, which is much quicker.
		linkDownloads = "cp -Rs " + quote(b.downloads+"/.") + ` "$1"` + archives
	}
	return slices.Concat([]string{
		"--variant=extract", "--format=null", "--skip=download/empty", "--skip=cleanup",
		// This gives the folders that mmdebstrap mounts on. It keeps no list of a package's files, so unpack.sh does the rest.
		"--include=base-files",
		"--keyring=" + filepath.Join(b.stage, "keys"),
		`--aptopt=Acquire::Retries "3"`,
		`--setup-hook=mkdir -p "$1"` + archives + ` "$1"/var/lib/dpkg "$1"/recipes`,
		"--setup-hook=upload " + quote(filepath.Join(b.stage, "status")) + " /var/lib/dpkg/status",
		"--setup-hook=upload " + quote(settings) + " /etc/apt/apt.conf.d/50host",
		"--setup-hook=" + linkDownloads,
		`--setup-hook=ls "$1"` + archives + ` >"$1"/recipes/had`,
		"--extract-hook=sync-in " + quote(filepath.Join(b.stage, "recipes")) + " /recipes",
		`--extract-hook=sh "$1"/recipes/base/unpack.sh "$1" ` + strings.Join(slices.Concat(base.packages, b.recipe.packages), " "),
		`--extract-hook=cd "$1"` + archives + ` && xargs rm -rf lock partial <"$1"/recipes/had`,
		"--extract-hook=sync-out " + archives + " " + quote(b.downloads),
		`--extract-hook=env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin chroot "$1" /bin/sh /recipes/base/setup.sh ` + b.recipe.name,
		// mmdebstrap would pass its own archive on a kilobyte at a time.
		`--extract-hook=echo "stage: importing the files" && tar -C "$1" --create --format=pax --record-size=` + strconv.Itoa(tarRecordBytes) +
			` --pax-option=delete=atime,delete=ctime --sort=name --numeric-owner --xattrs ` +
			`--exclude=./dev --exclude=./proc --exclude=./sys --exclude=./usr/sbin/policy-rc.d . >&3`,
		suite, "/dev/null",
	}, aptSources(ctx, b.mirror))
}

func quote(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }

// writeRootfs writes the image's files as a tar stream.
func (b bootstrap) writeRootfs(ctx context.Context, to io.Writer) error {
	command, err := mmdebstrapCommand(ctx)
	if err != nil {
		return err
	}
	// A proxy's password must not show in the list of processes.
	settings := filepath.Join(b.stage, "apt.conf")
	if err := os.WriteFile(settings, []byte(aptSettings(ctx)), 0o600); err != nil {
		return err
	}
	b.report("building from Debian packages, once")
	cmd := exec.CommandContext(ctx, command[0], append(command[1:], b.arguments(ctx, settings, slices.Contains(command, rootMode))...)...)
	// Inside its namespace, mmdebstrap may be unable to read the user's own folders.
	cmd.Dir, cmd.Env = "/", append(os.Environ(), "HOME="+b.stage)
	cmd.Stdin = strings.NewReader("")
	cmd.Stdout = to
	log, logWriter := io.Pipe()
	cmd.Stderr = logWriter
	// mmdebstrap unmounts and removes its folder on an interrupt, which all its processes must get.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGINT) }
	cmd.WaitDelay = 30 * time.Second

	complaints := make(chan string)
	go func() { complaints <- followLog(log, b.report) }()
	err = cmd.Run()
	_ = logWriter.Close()
	if complaint := <-complaints; err != nil {
		return fmt.Errorf("mmdebstrap: %w: %s", err, complaint)
	}
	return nil
}

// followLog reports each stage, and returns the lines most likely to explain a failure.
func followLog(log io.Reader, report func(string)) string {
	const kept = 8
	var complaints []string
	lines := bufio.NewReader(log)
	for {
		line, err := lines.ReadString('\n')
		line = strings.TrimSpace(line)
		if stage, ok := strings.CutPrefix(line, "stage: "); ok {
			report(stage)
		} else if strings.HasPrefix(line, "I: running apt-get update") {
			report("reading the package lists")
		} else if line != "" && !strings.HasPrefix(line, "I: ") {
			complaints = append(complaints, line)
		}
		if err != nil {
			return strings.Join(complaints[max(0, len(complaints)-kept):], "; ")
		}
	}
}
