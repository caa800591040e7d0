package e2b

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/sandpit-run/sandpit/jobs"
)

type buildStep struct {
	Type      string   `json:"type"`
	Args      []string `json:"args"`
	FilesHash string   `json:"filesHash"`
	Force     bool     `json:"force"`
	// ForceUpload makes no difference, as files are always asked for.
	ForceUpload bool `json:"forceUpload"`
}

// addUser gives any image what E2B's programs count on.
const addUser = `set -e
[ -x /bin/bash ] || { echo "E2B's SDKs need /bin/bash, which this image lacks" >&2; exit 1; }
id user >/dev/null 2>&1 || useradd -m -U -s /bin/bash user || adduser -D -s /bin/bash user
mkdir -p /etc/sudoers.d
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user`

// dockerfile has one instruction on each line.
type dockerfile struct {
	lines    []string
	settings templateSettings
	// hashes names the uploads that it copies from. Each is a folder of the build's context.
	hashes []string
}

var (
	hashForm     = regexp.MustCompile(`^[0-9a-f]{16,64}$`)
	variableForm = regexp.MustCompile(`^[\w.-]+$`)
	modeForm     = regexp.MustCompile(`^[0-7]{3,4}$`)
	imageForm    = regexp.MustCompile(`^[\w.:/@\[\]-]+$`)

	// A Dockerfile puts variables into words and takes quotes out, even in JSON's form.
	literal = strings.NewReplacer(`\`, `\\`, `$`, `\$`, `"`, `\"`, `'`, `\'`)
	// In a variable's value, $ keeps its meaning.
	quoted = strings.NewReplacer(`\`, `\\`, `"`, `\"`)
)

func words(list ...string) string {
	text, _ := json.Marshal(list) // It holds only strings.
	return string(text)
}

func (d *dockerfile) add(format string, values ...any) {
	d.lines = append(d.lines, fmt.Sprintf(format, values...))
}

func (d *dockerfile) home() string {
	if d.settings.User == "root" {
		return "/root"
	}
	return "/home/" + d.settings.User
}

func (d *dockerfile) absolute(name string) string {
	switch {
	case name == "~" || strings.HasPrefix(name, "~/"):
		return d.home() + name[1:]
	case path.IsAbs(name):
		return name
	}
	return cmp.Or(d.settings.Workdir, d.home()) + "/" + name
}

func checkUser(user string) error {
	if user == "" || (jobs.Sandbox{Language: "bash", User: user}).Validate() != nil || strings.Contains(user, "$") {
		return fmt.Errorf("%.64q is not a user's name", user)
	}
	return nil
}

func (d *dockerfile) addStep(step buildStep) error {
	args := append(slices.Clone(step.Args), "", "", "", "")
	if args[0] == "" {
		return fmt.Errorf("%.16s needs an argument", step.Type)
	}
	switch kind := strings.ToUpper(step.Type); kind {
	case "RUN":
		return d.run(args[0], cmp.Or(args[1], d.settings.User))
	case "COPY":
		return d.copy(step.FilesHash, args[0], args[1], cmp.Or(args[2], d.settings.User), args[3])
	case "ENV":
		return d.setVariables(step.Args)
	case "USER":
		d.settings.User = args[0]
		return checkUser(args[0])
	case "WORKDIR":
		if strings.ContainsAny(args[0], "\r\n") {
			return fmt.Errorf("the folder %.64q has a line break", args[0])
		}
		d.settings.Workdir = path.Clean(d.absolute(args[0]))
		d.add("USER %s", d.settings.User)
		d.add(`WORKDIR "%s"`, strings.ReplaceAll(quoted.Replace(d.settings.Workdir), "$", `\$`))
		return nil
	}
	return fmt.Errorf("%.16q is not supported; a step is RUN, COPY, ENV, USER or WORKDIR", step.Type)
}

func (d *dockerfile) run(command, user string) error {
	if d.settings.Workdir == "" {
		command = "cd; " + command
	}
	d.add("USER %s", user)
	d.add("RUN %s", words("/bin/bash", "-l", "-c", command))
	return checkUser(user)
}

func (d *dockerfile) copy(hash, from, to, owner, mode string) error {
	flags := "--chown=" + owner
	switch {
	case !hashForm.MatchString(hash):
		return errors.New("COPY needs a filesHash of 16 to 64 hexadecimal digits")
	case to == "":
		return errors.New("COPY needs a destination")
	case strings.Contains(from, "**"):
		return errors.New("COPY does not support **; name a folder instead")
	case mode != "" && !modeForm.MatchString(mode):
		return fmt.Errorf("COPY's mode must be in octal, not %.16q", mode)
	case mode != "":
		flags += " --chmod=" + mode
	}
	if !slices.Contains(d.hashes, hash) {
		d.hashes = append(d.hashes, hash)
	}
	d.add("COPY %s %s", flags, words(literal.Replace(hash+path.Join("/", from)), literal.Replace(d.absolute(to))))
	return checkUser(owner)
}

func (d *dockerfile) setVariables(args []string) error {
	if len(args)%2 != 0 {
		return errors.New("ENV needs a value for each name")
	}
	for pair := range slices.Chunk(args, 2) {
		if !variableForm.MatchString(pair[0]) || strings.ContainsAny(pair[1], "\r\n") {
			return fmt.Errorf("the variable %.64q must have a plain name, and a value of one line", pair[0])
		}
		d.add(`ENV %s="%s"`, pair[0], quoted.Replace(pair[1]))
	}
	return nil
}

// write gives the text, and for each of its lines the step as the SDKs name it. It adds the user unless the base has one.
func (d *dockerfile) write(from string, steps []buildStep) (text string, stepOfLine []string, err error) {
	mark := func(step string) {
		for len(stepOfLine) < len(d.lines) {
			stepOfLine = append(stepOfLine, step)
		}
	}
	if d.add("FROM %s", from); !imageForm.MatchString(from) {
		return "", nil, invalid("%.200q is not an image's name", from)
	}
	if d.settings.User == "" {
		d.settings.User = defaultUser
		d.add("USER root")
		d.add("RUN %s", words("/bin/sh", "-c", addUser))
	}
	if err := checkUser(d.settings.User); err != nil {
		return "", nil, invalid("the base template: %v", err)
	}
	mark("base")
	for i, step := range steps {
		if err := d.addStep(step); err != nil {
			return "", nil, invalid("step %d: %v", i+1, err)
		}
		mark(strconv.Itoa(i + 1))
	}
	d.add("ENV %s", d.settings.variable())
	mark("finalize")
	return strings.Join(d.lines, "\n") + "\n", stepOfLine, nil
}
