package devstack

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
)

// defaultMajor is the version of the stock image that a new cluster gets where the system has no binaries.
const defaultMajor = "17"

// untilInputEnds runs its arguments, and stops them when standard input ends. The docker command passes that end on,
// so the container goes when we do.
const untilInputEnds = `exec 3<&0; "$@" & child=$!; (cat <&3 >/dev/null; kill -INT $child) & wait $child`

// containerLauncher runs Postgres through the docker command, on the same files and as the same user as on the host.
type containerLauncher struct {
	image string
	dir   stateDir
	owner account
}

func newContainerLauncher(ctx context.Context, cfg Config, dir stateDir, owner account, major string) (launcher, error) {
	c := containerLauncher{cmp.Or(cfg.PostgresImage, "postgres:"+cmp.Or(major, defaultMajor)), dir, owner}
	if err := c.ensureImage(ctx, cfg); err != nil {
		if cfg.PostgresImage != "" {
			return nil, fmt.Errorf("image %s: %w", c.image, err)
		}
		return nil, fmt.Errorf("not installed, and the image %s is not to be had (%w); run: apt-get install %s",
			c.image, err, strings.TrimSuffix("postgresql-"+major, "-"))
	}
	// initdb insists that its user has a name.
	passwd := fmt.Sprintf("postgres:x:%d:%d::/:/bin/sh\n", owner.uid, owner.gid)
	if err := errors.Join(os.RemoveAll(dir.path("passwd")), os.WriteFile(dir.path("passwd"), []byte(passwd), 0o600)); err != nil {
		return nil, err
	}
	return c, os.Lchown(dir.path("passwd"), owner.uid, owner.gid)
}

func (c containerLauncher) ensureImage(ctx context.Context, cfg Config) error {
	if exec.CommandContext(ctx, "docker", "image", "inspect", "--", c.image).Run() == nil {
		return nil
	}
	cfg.log().Info("pulling Postgres", "image", c.image)
	output, err := exec.CommandContext(ctx, "docker", "pull", "--quiet", "--", c.image).CombinedOutput()
	if message, _, _ := strings.Cut(string(output), "\n"); err != nil && message != "" {
		return errors.New(message)
	}
	return err
}

func (containerLauncher) root() string { return "/sandpit" }

func (c containerLauncher) initdb(args []string) *exec.Cmd {
	return c.command("--network=none", "initdb", args)
}

func (c containerLauncher) server(port int, args []string) *exec.Cmd {
	publish := fmt.Sprintf("--publish=%s:%d:5432", loopback, port)
	// The port is reached from the bridge's address, which the rules that initdb writes leave out.
	const allowBridge = `echo 'host all all all scram-sha-256' >/tmp/hba.conf && exec postgres "$@"`
	return c.command(publish, "sh", append([]string{"-c", allowBridge, "sh", "-h", "*", "-c", "hba_file=/tmp/hba.conf"}, args...))
}

func (c containerLauncher) command(network, program string, args []string) *exec.Cmd {
	return exec.Command("docker", append([]string{
		"run", "--rm", "--interactive", network, "--log-driver=none", "--shm-size=256m", "--tmpfs=/tmp",
		"--cap-drop=ALL", "--security-opt=no-new-privileges", fmt.Sprintf("--user=%d:%d", c.owner.uid, c.owner.gid),
		bindMount(string(c.dir), c.root()), bindMount(c.dir.path("passwd"), "/etc/passwd"),
		"--entrypoint=sh", "--", c.image, "-c", untilInputEnds, "sh", program,
	}, args...)...)
}

// bindMount quotes the source, as the flag's value is read as CSV.
func bindMount(source, target string) string {
	return fmt.Sprintf(`--mount=type=bind,"source=%s",target=%s`, strings.ReplaceAll(source, `"`, `""`), target)
}
