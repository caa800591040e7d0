package guest_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/runtimes/guest"
)

func TestLookUp(t *testing.T) {
	const passwd = "root:x:0:0::/root:/bin/sh\n# old:x:5:5::/:\nbroken\nnoid:x::::/:\nnode:x:1000:1000::/home/node:/bin/sh\napp:x:70:71::/app:/bin/sh\nfar:x:70000:1::/:"
	const group = "root:x:0:\nstaff:x:50:node,app\nwide:x:70000:app\naudio:x:29:app"
	saved := map[string]func(string) string{
		"clean":           func(text string) string { return text + "\n" },
		"no last newline": func(text string) string { return text },
		"BOM and CRLF":    func(text string) string { return "\ufeff" + strings.ReplaceAll(text+"\n", "\n", "\r\n") },
	}
	for wanted, want := range map[string]string{
		"root":      "{0 0 [] root /root}",
		"0":         "{0 0 [] root /root}",
		"app":       "{70 71 [29 50] app /app}",
		"70":        "{70 71 [29 50] app /app}",
		"app:staff": "{70 50 [] app /app}",
		"app:9":     "{70 9 [] app /app}",
		"5":         "{5 5 [] 5 }",
		"node":      "{1000 1000 [50] node /home/node}",
		"sandpit":   "{1000 1000 [] sandpit /tmp/home}",
		"absent":    `no user "absent"`,
		"broken":    `no user "broken"`,
		"noid":      `no user "noid"`,
		"app:none":  `no group "none"`,
		":staff":    "names no user",
		"far":       "only 0 to 65535",
		"1:65536":   "only 0 to 65535",
		"-1":        "cannot look up",
	} {
		for how, save := range saved {
			account, err := guest.LookUp(wanted, save(passwd), save(group))
			got := fmt.Sprint(account)
			if err != nil {
				got = err.Error()
			}
			if !strings.Contains(got, want) {
				t.Errorf("%s, %s: got %s, want %s", wanted, how, got, want)
			}
		}
	}
}
