package jobs

import (
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/sandpit-run/sandpit/jobs/internal/strictjson"
)

// The sizes that hold on every worker.
const (
	maxInputBytes = 64 << 20
	// maxEntries bounds files, and any list or map with no lower bound of its own.
	maxEntries = strictjson.MaxEntries
	maxSteps   = 64
	maxGlobs   = 64
	maxHosts   = 64
	maxCaches  = 16
	maxLabels  = 64

	maxNameBytes  = 128
	maxReuseBytes = 256
	maxLabelBytes = 1024
	// maxWordBytes keeps an argument or a variable under the kernel's 128 KiB.
	maxWordBytes = 127 << 10
	// maxWordsBytes keeps a command and two sets of variables under the kernel's 2 MiB.
	maxWordsBytes = 256 << 10

	maxAttempts     = 100
	maxStartWithinS = 365 * 24 * 60 * 60
)

// Validate checks all that holds whatever the operator's settings. ID and Queue may be empty.
// An error is an *InvalidError.
func (j Job) Validate() error {
	if strings.TrimSpace(j.Language) == "" && j.Sandbox == "" {
		return invalid("language", `is required, for example "python"`)
	}
	return firstError(
		checkOptionalName("id", j.ID, maxIDLength),
		checkOptionalName("queue", j.Queue, maxQueueLength),
		checkOptionalName("from", j.From, maxIDLength),
		checkText("language", j.Language, maxNameBytes),
		checkText("runtime", j.Runtime, maxNameBytes),
		checkText("reuse", j.Reuse, maxReuseBytes),
		j.checkSandbox(),
		j.checkTemplateBuild(),
		j.checkCombination(),
		j.checkEnvironment(),
		checkKind("kind", j.Kind),
		j.Command.check("command"),
		checkEach("steps", j.Steps, maxSteps, checkStep),
		j.checkInput(),
		j.checkTests(),
		checkFiles(j.Files),
		checkEach("remove", j.Remove, maxEntries, checkPath),
		checkEach("artifacts", j.Artifacts, maxGlobs, checkGlob),
		checkEach("caches", j.Caches, maxCaches, checkEntry),
		checkEnv("env", j.Env),
		j.Limits.check("limits"),
		j.BuildLimits.check("build_limits"),
		j.Network.check("network"),
		checkSecrets(j.Secrets, j.Env),
		checkRange("start_within_s", j.StartWithinS, 0, maxStartWithinS),
		checkRange("max_attempts", float64(j.MaxAttempts), 1, maxAttempts),
		checkLabels(j.Labels),
	)
}

func (j Job) checkCombination() error {
	hasCommand, hasSteps := !j.Command.IsZero(), len(j.Steps) > 0
	hasStdin := j.Stdin != "" || len(j.StdinBase64) > 0
	switch {
	case j.Code == "" && !hasCommand && !hasSteps && j.From == "" && len(j.Files) == 0:
		return invalid("code", "is missing or empty, and the job has no command, steps or from to run instead")
	case hasCommand && hasSteps:
		return invalid("steps", "cannot be used with command; make the command a step")
	case j.Kind != "" && hasSteps:
		return invalid("kind", "cannot be used with steps; give each step its own kind")
	case j.BuildOnly && (hasCommand || hasSteps):
		return invalid("build_only", "cannot be used with command or steps, which replace the language's build step")
	case j.Stdin != "" && len(j.StdinBase64) > 0:
		return invalid("stdin_base64", "cannot be used with stdin")
	case hasStdin && hasSteps && j.Steps[len(j.Steps)-1].Stdin != "":
		return invalid("stdin", "is the input of the last step, which has a stdin of its own")
	case len(j.Remove) > 0 && j.From == "":
		return invalid("remove", "needs from, the workspace to remove the paths from")
	case j.From != "" && j.From == j.ID:
		return invalid("from", "names this job itself")
	}
	return nil
}

func (j Job) checkInput() error {
	total := len(j.Code) + len(j.Stdin) + len(j.StdinBase64)
	for _, file := range j.Files {
		total += len(file.Content) + len(file.Base64)
	}
	for _, step := range j.Steps {
		total += len(step.Stdin)
	}
	for _, test := range j.Tests {
		total += test.inputBytes()
	}
	if total > maxInputBytes {
		return invalid("", "code, files, stdin and tests come to %d bytes, and the limit is %d MiB", total, maxInputBytes>>20)
	}
	return firstError(checkUTF8("code", j.Code), checkUTF8("stdin", j.Stdin))
}

func checkStep(field string, step Step) error {
	if step.Command.IsZero() {
		return invalid(field+".command", "is required")
	}
	return firstError(
		step.Command.check(field+".command"),
		checkText(field+".name", step.Name, maxNameBytes),
		checkKind(field+".kind", step.Kind),
		checkUTF8(field+".stdin", step.Stdin),
		checkEnv(field+".env", step.Env),
		step.Limits.check(field+".limits"),
		step.Network.check(field+".network"),
	)
}

func checkKind(field string, kind Kind) error {
	if kind != "" && kind != KindBuild && kind != KindRun {
		return invalid(field, `must be "build" or "run", not %.32q`, kind)
	}
	return nil
}

func (c Command) check(field string) error {
	switch {
	case c.Argv == nil:
		return checkWord(field, c.Shell)
	case c.Shell != "":
		return invalid(field, "has both Argv and Shell")
	case len(c.Argv) == 0 || c.Argv[0] == "":
		return invalid(field, "must start with the name of a program")
	}
	total := 0
	for _, word := range c.Argv {
		total += len(word) + 1
	}
	if total > maxWordsBytes {
		return invalid(field, "is %d bytes, and the limit is %d", total, maxWordsBytes)
	}
	return checkEach(field, c.Argv, maxEntries, checkWord)
}

func (n *Network) check(field string) error {
	if n == nil {
		return nil
	}
	return checkEach(field+".allow", n.Allow, maxHosts, checkEntry)
}

func checkEnv(field string, env map[string]string) error {
	total := 0
	for _, name := range slices.Sorted(maps.Keys(env)) {
		if name == "" || strings.ContainsAny(name, "=\x00") || !utf8.ValidString(name) {
			return invalid(strictjson.Member(field, name), "a name must be UTF-8, not empty, and without = or NUL")
		}
		if err := checkWord(strictjson.Member(field, name), name+"="+env[name]); err != nil {
			return err
		}
		total += len(name) + len(env[name]) + 2
	}
	if total > maxWordsBytes {
		return invalid(field, "is %d bytes, and the limit is %d", total, maxWordsBytes)
	}
	return checkCount(field, len(env), maxEntries)
}

func checkLabels(labels map[string]string) error {
	for _, name := range slices.Sorted(maps.Keys(labels)) {
		field := strictjson.Member("labels", name)
		if name == "" || len(name) > maxNameBytes {
			return invalid(field, "a name must be 1 to %d bytes", maxNameBytes)
		}
		if err := firstError(checkUTF8(field, name), checkUTF8(field, labels[name]), checkSize(field, labels[name], maxLabelBytes)); err != nil {
			return err
		}
	}
	return checkCount("labels", len(labels), maxLabels)
}

func checkEach[T any](field string, items []T, most int, check func(field string, item T) error) error {
	if err := checkCount(field, len(items), most); err != nil {
		return err
	}
	for i, item := range items {
		if err := check(strictjson.Element(field, i), item); err != nil {
			return err
		}
	}
	return nil
}

func checkCount(field string, count, most int) error {
	if count > most {
		return invalid(field, "has %d entries, and the limit is %d", count, most)
	}
	return nil
}

func checkWord(field, word string) error { return checkText(field, word, maxWordBytes) }

// checkEntry checks a host or a cache's name, whose syntax is the worker's to judge.
func checkEntry(field, entry string) error {
	const longestHostAndPort = 300
	if entry == "" {
		return invalid(field, "is empty")
	}
	return checkText(field, entry, longestHostAndPort)
}

// checkText checks a string that reaches the kernel or the database, where NUL cannot go.
func checkText(field, text string, maxBytes int) error {
	if strings.ContainsRune(text, 0) {
		return invalid(field, "has a NUL character")
	}
	return firstError(checkSize(field, text, maxBytes), checkUTF8(field, text))
}

func checkSize(field, text string, maxBytes int) error {
	if len(text) > maxBytes {
		return invalid(field, "is %d bytes, and the limit is %d", len(text), maxBytes)
	}
	return nil
}

// checkUTF8 matters for a Job made in Go, whose other bytes encoding/json would silently replace.
func checkUTF8(field, text string) error {
	if !utf8.ValidString(text) {
		return invalid(field, "is not valid UTF-8; other bytes go in a file's base64 or in stdin_base64")
	}
	return nil
}
