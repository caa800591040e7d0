package guest

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/user"
)

// MaxAccountsBytes is how much of /etc/passwd and of /etc/group is read.
const MaxAccountsBytes = 1 << 20

// Account is a user of an image.
type Account struct {
	UID, GID int
	// Groups are the supplementary ones.
	Groups     []uint32
	Name, Home string
}

// LookUp finds a name or a number, perhaps with a colon and a group, in the text of /etc/passwd and /etc/group.
// A number needs no entry, and then has the group of that number. An error blames what was asked for.
func LookUp(wanted, passwd, group string) (Account, error) {
	name, groupName, _ := strings.Cut(wanted, ":")
	if name == "" { // The library would take that for root.
		return Account{}, fmt.Errorf("%.100q names no user", wanted)
	}
	passwd, group = completed(passwd, group)
	number, notNumber := strconv.Atoi(name)
	found, err := user.GetExecUser(wanted, &user.ExecUser{Gid: number}, strings.NewReader(passwd), strings.NewReader(group))
	switch {
	case errors.Is(err, user.ErrNoPasswdEntries):
		return Account{}, fmt.Errorf("the image has no user %.100q in its /etc/passwd", name)
	case errors.Is(err, user.ErrNoGroupEntries):
		return Account{}, fmt.Errorf("the image has no group %.100q in its /etc/group", groupName)
	case err != nil:
		return Account{}, fmt.Errorf("cannot look up the user %.100q: %w", wanted, err)
	case min(found.Uid, found.Gid) < 0 || max(found.Uid, found.Gid) > MaxID:
		return Account{}, fmt.Errorf("%.100q has the ids %d:%d, and a sandbox has only 0 to %d", wanted, found.Uid, found.Gid, MaxID)
	}
	if notNumber == nil {
		if named, _ := user.ParsePasswdFilter(strings.NewReader(passwd), func(u user.User) bool { return u.Uid == number }); len(named) > 0 {
			name = named[0].Name
		}
	}
	account := Account{UID: found.Uid, GID: found.Gid, Name: name, Home: found.Home}
	for _, id := range slices.Compact(slices.Sorted(slices.Values(found.Sgids))) {
		if id >= 0 && id <= MaxID {
			account.Groups = append(account.Groups, uint32(id))
		}
	}
	return account, nil
}

// Names gives the names of users and of groups by their ids, from the same two texts.
func Names(passwd, group string) (users, groups map[int]string) {
	byID := func(text string) map[int]string {
		names := map[int]string{}
		for line := range strings.Lines(text) {
			fields := strings.Split(line, ":")
			if id, _ := strconv.Atoi(fields[idField]); names[id] == "" {
				names[id] = fields[0]
			}
		}
		return names
	}
	passwd, group = completed(passwd, group)
	return byID(passwd), byID(group)
}

// completed adds root and the usual user. The first entry that matches counts, so they are known in any image, and hide none of the image's.
func completed(passwd, group string) (string, string) {
	return entries(passwd) + "root:x:0:0::/root:/bin/sh\n" + Passwd(""), entries(group) + "root:x:0:\n" + Group("")
}

// idField is the place of the id in a line of either file.
const idField = 2

// entries leaves out comments and damaged lines, which the library would give the id 0.
func entries(text string) string {
	var kept strings.Builder
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		line = strings.TrimSpace(line)
		fields := strings.Split(line, ":")
		if len(fields) <= idField || line[0] == '#' || strings.Contains(line, "\x00") {
			continue
		}
		if _, err := strconv.Atoi(fields[idField]); err == nil {
			kept.WriteString(line + "\n")
		}
	}
	return kept.String()
}
