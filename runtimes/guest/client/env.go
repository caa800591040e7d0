package client

import (
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
)

// baseEnv is what every command starts from. An image's HOME, USER and PWD are for another user and folder.
func (c Config) baseEnv() []string {
	env := without(c.ImageEnv, "HOME", "USER", "PWD")
	// Only the guest knows the name and the home of another user.
	if c.Spec.User == "" {
		env = append(env, "HOME="+c.Root+runtimes.HomeDir, "USER="+guest.UserName)
	}
	return overlay([]string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8"}, env)
}

func without(env []string, names ...string) []string {
	return slices.DeleteFunc(slices.Clone(env), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains(names, name)
	})
}

// overlay keeps each name once, in its first place and with its last value.
func overlay(base, over []string) []string {
	var env []string
	places := map[string]int{}
	for _, entry := range slices.Concat(base, over) {
		name, _, _ := strings.Cut(entry, "=")
		if place, seen := places[name]; seen {
			env[place] = entry
		} else {
			places[name], env = len(env), append(env, entry)
		}
	}
	return env
}
