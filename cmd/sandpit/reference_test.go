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

// This file generates docs/settings.md and docs/flags.md from the parser's model of the command line.

const regenerate = "go test ./cmd/sandpit -run Reference -update"

var update = flag.Bool("update", false, "write docs/settings.md and docs/flags.md")

const settingsIntroduction = `# Settings

<!-- Generated from cmd/sandpit by: ` + regenerate + ` -->

Every setting is a flag and a variable. The flag wins, and an empty variable counts as unset. Give URLs that hold a
password as variables, since other users can read a process's flags.

A time is written as ~90s~, ~12h~ or ~30d~, and MB means 2²⁰ bytes. Commas separate the entries of a list. Language profiles,
limits and build rules are in the [config file](config.md); each command's other flags are in [flags.md](flags.md).
`

const flagsIntroduction = `# Flags

<!-- Generated from cmd/sandpit by: ` + regenerate + ` -->

This page lists the arguments and flags of every command; [cli.md](cli.md) shows how to use them. A flag that can also be
given as a variable is a setting: it is only named here, and explained in [settings.md](settings.md). Every command also
takes ~--help~, which prints examples, and the settings ~--log-level~ and ~--log-format~.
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
			meaning, commands := escapeCell(strings.TrimSuffix(flag.Help, " $"+variable)), strings.Join(setting.commands, ", ")
			if group == "Logs" {
				commands = "all"
			}
			page += fmt.Sprintf("| `%s`<br>`--%s` | %s | %s | %s |\n", variable, flag.Name, defaultCell(flag.Value), meaning, commands)
		}
	}
	return page
}

func flagsPage() string {
	page := strings.ReplaceAll(flagsIntroduction, "~", "`")
	for _, command := range leaves() {
		page += "\n## sandpit " + fullName(command) + "\n\n" + command.Help + "\n"
		var rows, settings []string
		for _, argument := range command.Positional {
			rows = append(rows, fmt.Sprintf("| `%s` | %s | %s |\n", argument.Summary(), defaultCell(argument), escapeCell(argument.Help)))
		}
		// The first group holds the flags that every command has.
		for _, flag := range slices.Concat(command.AllFlags(true)[1:]...) {
			if flag.Tag.Get("env") != "" {
				settings = append(settings, flagNames(flag))
				continue
			}
			names, meaning := flagNames(flag), escapeCell(flag.Help)
			if !flag.IsBool() {
				names = strings.TrimSuffix(names, "`") + " " + cmp.Or(flag.PlaceHolder, "VALUE") + "`"
			}
			// Only its group's title tells a limit of a build step from that of a run step.
			if flag.Group != nil && strings.HasPrefix(flag.Group.Title, "Limits") {
				meaning = strings.Replace(flag.Group.Title, "Limits", "Limit", 1) + ". " + meaning
			}
			rows = append(rows, fmt.Sprintf("| %s | %s | %s |\n", names, defaultCell(flag.Value), meaning))
		}
		if len(rows) > 0 {
			page += "\n| Argument or flag | Default | Meaning |\n|---|---|---|\n" + strings.Join(rows, "")
		}
		if len(settings) > 0 {
			page += "\n[Settings](settings.md): " + strings.Join(settings, ", ") + ".\n"
		}
	}
	return page
}

func flagNames(flag *kong.Flag) string {
	var names []string
	if flag.Short != 0 {
		names = append(names, "`-"+string(flag.Short)+"`")
	}
	for _, name := range append([]string{flag.Name}, flag.Aliases...) {
		names = append(names, "`--"+name+"`")
	}
	return strings.Join(names, " or ")
}

func escapeCell(text string) string { return strings.NewReplacer("|", `\|`, "*", `\*`).Replace(text) }

func defaultCell(value *kong.Value) string {
	if !value.HasDefault {
		return ""
	}
	return "`" + value.Default + "`"
}

func TestReferencePagesMatchTheCode(t *testing.T) {
	for path, want := range map[string]string{"../../docs/settings.md": settingsPage(), "../../docs/flags.md": flagsPage()} {
		if *update {
			if err := os.WriteFile(path, []byte(want), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		if page, err := os.ReadFile(path); err != nil || string(page) != want {
			t.Errorf("%s is stale (%v); regenerate it with: %s", path, err, regenerate)
		}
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
