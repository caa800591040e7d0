package jobs

import (
	"regexp"
	"strconv"
	"strings"
)

const maxImageBytes = 512

var (
	templateName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$`)
	// A user or a group is a name or a number. No name starts with a dash, which programs would take for an option.
	userAndGroup = regexp.MustCompile(`^\w[\w.@$-]{0,63}(:\w[\w.@$-]{0,63})?$`)
)

// CheckTemplate returns an *InvalidError unless name is 1 to 64 of A-Z, a-z, 0-9, _, . and -, and starts with a letter or a digit.
func CheckTemplate(name string) error {
	if !templateName.MatchString(name) {
		return invalid("template", "a name must be 1 to 64 of A-Z a-z 0-9 _ . -, and start with a letter or a digit, not %.140q", name)
	}
	return nil
}

// SplitTemplate reads name or name:version. The version is 0 if there is none, and -1 if it is not a number from 1 up.
func SplitTemplate(template string) (name string, version int) {
	name, text, found := strings.Cut(template, ":")
	if !found {
		return name, 0
	}
	number, err := strconv.ParseInt(text, 10, 32)
	if err != nil || text[0] < '1' {
		return name, -1
	}
	return name, int(number)
}

// checkEnvironment leaves the syntax of an image's name to the worker.
func (j Job) checkEnvironment() error {
	name, version := SplitTemplate(j.Template)
	switch {
	case j.Template != "" && j.Image != "":
		return invalid("image", "cannot be used with template, which has an image of its own")
	case j.Template != "" && CheckTemplate(name) != nil:
		return CheckTemplate(name)
	case version < 0:
		return invalid("template", "%.140q must have a version from 1 up after the colon; leave both out for the latest", j.Template)
	case j.User != "" && !userAndGroup.MatchString(j.User):
		return invalid("user", `must be a name or a number, such as "root" or "1000", perhaps with a colon and a group, not %.140q`, j.User)
	}
	return firstError(checkText("image", j.Image, maxImageBytes), checkText("cwd", j.Cwd, maxPathBytes))
}
