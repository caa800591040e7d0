package main

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
)

var update = flag.Bool("update", false, "write docs/settings.md")

const settingsIntroduction = `# Settings

<!-- Generated from cmd/sandpit by: go test ./cmd/sandpit -run Settings -update -->

Every setting is a flag and a variable. The flag wins, and an empty variable counts as unset. Give URLs that hold a
password as variables, since other users can read a process's flags.

A time is written as ~90s~, ~12h~ or ~30d~, and MB means 2²⁰ bytes. Commas part the entries of a list. Language profiles,
limits and build rules are in the [config file](languages.md); the flags that describe one job are in [cli.md](cli.md).
`

// leaves are the commands that can be run.
func leaves() []*kong.Node { return newParser(&commandLine{}).Model.Leaves(true) }

type setting struct {
	flag     *kong.Flag
	commands []string
}

func settingsByGroup() (groups []string, settings map[string][]*setting) {
	settings = map[string][]*setting{}
	seen := map[string]*setting{}
	commands := leaves()
	// The worker has most of them, so its groups and their order are the page's.
	worker := slices.IndexFunc(commands, func(command *kong.Node) bool { return command.Name == "worker" })
	for _, command := range slices.Concat(commands[worker:], commands[:worker]) {
		for _, flag := range slices.Concat(command.AllFlags(true)...) {
			if flag.Tag.Get("env") == "" {
				continue
			}
			key := fmt.Sprint(flag.Name, flag.Help, flag.Default)
			if seen[key] == nil {
				group := cmp.Or(flag.Group, &kong.Group{Title: "General"}).Title
				if group == "Job" {
					group = "General"
				}
				if settings[group] == nil {
					groups = append(groups, group)
				}
				seen[key] = &setting{flag: flag}
				settings[group] = append(settings[group], seen[key])
			}
			if name := strings.Fields(fullName(command))[0]; !slices.Contains(seen[key].commands, name) {
				seen[key].commands = append(seen[key].commands, name)
			}
		}
	}
	return slices.Concat(groups[2:], groups[:2]), settings // logs and the rest come last
}

func settingsPage() string {
	page := strings.ReplaceAll(settingsIntroduction, "~", "`")
	groups, settings := settingsByGroup()
	for _, group := range groups {
		page += "\n## " + group + "\n\n| Variable and flag | Default | Meaning | Commands |\n|---|---|---|---|\n"
		for _, setting := range settings[group] {
			flag, variable := setting.flag, setting.flag.Tag.Get("env")
			meaning := strings.NewReplacer("|", `\|`, "*", `\*`).Replace(strings.TrimSuffix(flag.Help, " $"+variable))
			initial, commands := "", strings.Join(setting.commands, ", ")
			if flag.HasDefault {
				initial = "`" + flag.Default + "`"
			}
			if group == "Logs" {
				commands = "all"
			}
			page += fmt.Sprintf("| `%s`<br>`--%s` | %s | %s | %s |\n", variable, flag.Name, initial, meaning, commands)
		}
	}
	return page
}

func TestSettingsPageMatchesTheCode(t *testing.T) {
	const path = "../../docs/settings.md"
	if *update {
		if err := os.WriteFile(path, []byte(settingsPage()), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if page, err := os.ReadFile(path); err != nil || string(page) != settingsPage() {
		t.Errorf("%s has drifted (%v); run: go test ./cmd/sandpit -run Settings -update", path, err)
	}
}

func TestEachFlagOfAServiceIsASetting(t *testing.T) {
	for _, command := range leaves() {
		for _, flag := range command.Flags {
			if slices.Contains([]string{"worker", "dev", "serve"}, command.Name) && !flag.Hidden && !strings.HasPrefix(flag.Tag.Get("env"), "SANDPIT_") {
				t.Errorf("--%s of %s has no variable", flag.Name, command.Name)
			}
		}
	}
}
