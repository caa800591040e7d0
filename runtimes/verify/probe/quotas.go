package probe

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"
)

// quota is something that Linux counts for each user, across namespaces.
type quota struct {
	name string
	// most is above what hosts commonly allow, and bounds the probe where nothing else does.
	most int
	// take gets one more, which lasts until the process ends.
	take func() error
}

func quotas(number int) []quota {
	return []quota{
		{"POSIX queues", 64, func() error {
			err := openQueue(traceName(number), unix.O_CREAT|unix.O_EXCL, nil)
			if err == nil {
				removeQueue(traceName(number)) // Its bytes count for as long as it is open.
			}
			return err
		}},
		{"inotify instances", 10000, func() error { _, err := unix.InotifyInit1(0); return err }},
	}
}

// hoard uses each quota up, and says how far it got.
func hoard(number int) error {
	var took []string
	for _, q := range quotas(number) {
		var err error
		count := 0
		for ; count < q.most; count++ {
			if err = q.take(); err != nil {
				break
			}
		}
		switch {
		case errors.Is(err, unix.ENOSYS):
			took = append(took, "no "+q.name+" (there are none)")
		case err == nil, errors.Is(err, unix.EMFILE) && outOfDescriptors():
			took = append(took, fmt.Sprintf("%d %s (it met no quota)", count, q.name))
		case errors.Is(err, unix.EMFILE):
			took = append(took, fmt.Sprintf("all its %d %s", count, q.name))
		default:
			return fmt.Errorf("take %s: %w", q.name, err)
		}
	}
	return announce(strings.Join(took, " and "))
}

// outOfDescriptors tells the process's own limit from a quota, as both give EMFILE.
func outOfDescriptors() bool {
	fd, err := unix.Dup(0)
	if err == nil {
		_ = unix.Close(fd)
	}
	return err != nil
}

func takeShare(number int) finding {
	var refused []string
	for _, q := range quotas(number) {
		if err := unlessAbsent(q.take()); err != nil {
			refused = append(refused, fmt.Sprintf("%s (%v)", q.name, err))
		}
	}
	if len(refused) > 0 {
		return breached("was refused %s", strings.Join(refused, " and "))
	}
	return held("was not kept from its own")
}
