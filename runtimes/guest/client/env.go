package client

import (
	"slices"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest"
)

// baseEnv is what every command starts from. An image's HOME and USER are for another user.
func baseEnv(image []string, root string) []string {
	return overlay([]string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8"},
		slices.Concat(image, []string{"HOME=" + root + runtimes.HomeDir, "USER=" + guest.UserName}))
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
