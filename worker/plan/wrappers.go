package plan

import (
	"path"
	"slices"
	"strings"
)

// wrapper is a program that runs the rest of its arguments as a command.
type wrapper struct {
	// valueOptions take the next argument as their value.
	valueOptions []string
	// operands come between the options and the command.
	operands int
}

var wrappers = map[string]wrapper{
	"ccache":   {},
	"command":  {},
	"corepack": {},
	"env":      {valueOptions: []string{"-u", "--unset", "-C", "--chdir"}},
	"exec":     {valueOptions: []string{"-a"}},
	"nice":     {valueOptions: []string{"-n", "--adjustment"}},
	"nohup":    {},
	"npx":      {valueOptions: []string{"-p", "--package"}},
	"stdbuf":   {valueOptions: []string{"-i", "-o", "-e"}},
	"sudo":     {valueOptions: []string{"-u", "-g"}},
	"time":     {valueOptions: []string{"-f", "--format", "-o", "--output"}},
	"timeout":  {valueOptions: []string{"-s", "--signal", "-k", "--kill-after"}, operands: 1},
	"xargs":    {valueOptions: []string{"-a", "-d", "-I", "-L", "-n", "-P"}},
}

// unwrap finds the command that argv comes down to, such as pip in `env A=1 python -m pip`.
// It is empty if there is none.
func unwrap(argv []string) []string {
	for len(argv) > 0 {
		program := path.Base(argv[0])
		if matchesWord("python|python[0-9]*", program) {
			return pythonModule(argv)
		}
		if program == "command" && len(argv) > 1 && strings.EqualFold(argv[1], "-v") {
			return nil // It only looks the program up.
		}
		w, ok := wrappers[program]
		if !ok || !isInstalled(argv[0]) {
			break
		}
		argv = w.command(argv[1:])
	}
	return argv
}

// isInstalled tells the system's `test` or `time` from a job's own `./test` or `./time`.
func isInstalled(program string) bool {
	return !strings.Contains(program, "/") || strings.HasPrefix(program, "/bin/") || strings.HasPrefix(program, "/usr/")
}

func (w wrapper) command(args []string) []string {
	for len(args) > 0 && (strings.HasPrefix(args[0], "-") || strings.Contains(args[0], "=")) {
		if slices.Contains(w.valueOptions, args[0]) && len(args) > 1 {
			args = args[1:]
		}
		args = args[1:]
	}
	return args[min(w.operands, len(args)):]
}

// pythonModule turns `python -m NAME ...` into `NAME ...`, and leaves any other use as it is.
func pythonModule(argv []string) []string {
	for i := 1; i < len(argv) && isOption(argv[i]); i++ {
		option := strings.TrimLeft(argv[i][1:], "bBdEIOPqsSuv")
		switch {
		case option == "m" && i+1 < len(argv):
			return argv[i+1:]
		case len(option) > 1 && option[0] == 'm':
			return append([]string{option[1:]}, argv[i+1:]...)
		case option == "W" || option == "X":
			i++
		case strings.HasPrefix(option, "c"):
			return argv
		}
	}
	return argv
}

// inlineScript finds the script of `bash -c SCRIPT` or `eval SCRIPT`.
func inlineScript(argv []string) (script string, ok bool) {
	if argv[0] == "eval" {
		return strings.Join(argv[1:], " "), true
	}
	if !matchesWord("bash|sh|dash|ash|zsh", path.Base(argv[0])) {
		return "", false
	}
	inline := false
	for i := 1; i < len(argv); i++ {
		switch arg := argv[i]; {
		case !isOption(arg):
			return arg, inline
		case !strings.HasPrefix(arg, "--"):
			inline = inline || strings.Contains(arg, "c")
			i += strings.Count(strings.ToLower(arg), "o") // -o pipefail
		}
	}
	return "", false
}
