package kernels

import (
	_ "embed" // For the drivers.
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes"
)

var (
	//go:embed drivers/shell.sh
	shellDriver string
	//go:embed drivers/notebook.py
	pythonDriver string
	//go:embed drivers/notebook.cjs
	nodeDriver string
)

// language is how one kind of interpreter is started and spoken to.
type language struct {
	// command reads the driver from stdin and runs it. As an argument it would show in ps, and match a pkill -f.
	command []string
	driver  string
	// hello asks for the begin frames, and run then gives the cell.
	hello func(id string) string
	run   func(request) string
	// interrupt, if set, is sent beside SIGINT.
	interrupt string
	// names, if set, matches the variables that it can set.
	names *regexp.Regexp
	// noStdin is set if a cell cannot be given any.
	noStdin bool
}

// loadPython has a buffer of one byte, so that it reads nothing beyond the driver.
const loadPython = `exec(compile(__import__("io").BufferedReader(open(0, "rb", 0, closefd=False), 1).read(%d), "<sandpit>", "exec"), {"__name__": "sandpit"})`

var languages = map[string]language{
	"bash": {
		command: []string{"bash", "-c", fmt.Sprintf(`read -r -N %d driver; eval "$driver"`, len(shellDriver)), "bash"},
		driver:  shellDriver, hello: shellHello, run: shellRun, names: regexp.MustCompile(`^[A-Za-z_]\w*$`),
	},
	"python": {
		command: []string{"python3", "-u", "-c", fmt.Sprintf(loadPython, len(pythonDriver))},
		driver:  pythonDriver, hello: jsonHello, run: jsonRun,
	},
	"node":       nodeWith("javascript"),
	"typescript": nodeWith("typescript"),
	"r":          rLanguage(),
	"java":       javaLanguage(),
}

func nodeWith(syntax string) language {
	const load = `{const b = Buffer.alloc(%d); for (let n = 0; n < b.length;) n += fs.readSync(0, b, n, b.length - n) || process.exit(); vm.runInThisContext(b.toString(), "sandpit:")}`
	return language{
		// The driver borrows Node's own parser. The checks would abort Node when a loop in a callback is interrupted.
		command: []string{"node", "--expose-internals", "--no-force-async-hooks-checks", "-e", fmt.Sprintf(load, len(nodeDriver)), syntax},
		driver:  nodeDriver, hello: jsonHello, run: jsonRun, interrupt: `{"interrupt":true}` + "\n",
	}
}

// Supports reports whether a profile of this name has contexts.
func Supports(language string) bool {
	_, supported := languages[language]
	return supported
}

// argv ends with the token, where another worker finds it.
func (l language) argv(token string) []string { return append(slices.Clone(l.command), token) }

var isToken = regexp.MustCompile(`^[A-Z2-7]{26,64}$`).MatchString

// request is a cell as a driver gets it.
type request struct {
	Code string            `json:"code"`
	Env  map[string]string `json:"env"`
	// Dir is empty to stay, and Seed is 0 to keep the random numbers.
	Dir   string `json:"dir"`
	Stdin string `json:"stdin"`
	Seed  uint32 `json:"seed"`
}

func newRequest(cell Cell, l language) (request, error) {
	r := request{Code: cell.Code, Env: map[string]string{}, Dir: cell.Dir, Stdin: "/dev/null"}
	if r.Dir != "" && !path.IsAbs(r.Dir) {
		r.Dir = path.Join(runtimes.WorkspaceDir, r.Dir)
	}
	if strings.ContainsRune(r.Code, 0) {
		return r, invalid("code", "must not hold a NUL byte")
	}
	if l.noStdin && len(cell.Stdin) > 0 {
		return r, invalid("stdin", "cannot be given to a context of %s; write a file instead", cell.Language)
	}
	for _, entry := range cell.Env {
		name, value, _ := strings.Cut(entry, "=")
		if l.names != nil && !l.names.MatchString(name) {
			return r, invalid("env", "has the name %.64q, which a shell cannot set", name)
		}
		r.Env[name] = value
	}
	return r, nil
}

func newSeed() uint32 { return 1 + rand.Uint32N(math.MaxUint32) }

func jsonHello(id string) string { return `{"hello":"` + id + `"}` + "\n" }

func jsonRun(r request) string {
	line, _ := json.Marshal(r) // It holds only strings and a number.
	return string(line) + "\n"
}

func shellHello(id string) string { return "__sandpit_hello " + id + "\n" }

// shellRun gives commands for the shell's top level, to which an interrupt returns.
// Bash reads those a byte at a time, so the cell itself follows as data.
func shellRun(r request) string {
	data := fmt.Sprintf("__sandpit_prepare %s %s %s %d", quote(r.Code), quote(r.Dir), quote(r.Stdin), r.Seed)
	for name, value := range r.Env {
		data += " " + name + " " + quote(value)
	}
	// With builtin, && does not switch off set -e inside the cell.
	const run = `\builtin eval "${__sandpit_code:LINENO=0}" <"$__sandpit_stdin" >&61 2>&62 61>&- 62>&-`
	return fmt.Sprintf("__sandpit_read %d && %s && :\n%s__sandpit_finish $?\n", len(data), run, data)
}

func quote(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }
