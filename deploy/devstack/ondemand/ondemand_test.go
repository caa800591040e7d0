package ondemand

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// TestMain makes the test binary the service too.
func TestMain(m *testing.M) {
	path := os.Getenv("ONDEMAND_SERVICE")
	if path == "" {
		os.Exit(m.Run())
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	instance, err := Service(path).Register(WhileUsed)
	if err != nil {
		panic(err)
	}
	fmt.Println("serving")
	instance.Ready()
	<-instance.Context(ctx).Done()
}

func newService(t *testing.T) Service { return Service(filepath.Join(t.TempDir(), "service")) }

func use(t *testing.T, s Service) *Use {
	command := exec.Command(os.Args[0])
	command.Env = append(os.Environ(), "ONDEMAND_SERVICE="+string(s), "GORACE=atexit_sleep_ms=0")
	u, err := s.Use(t.Context(), command, io.Discard)
	if err != nil {
		t.Error(err)
	}
	return u
}

func pid(s Service) int {
	seen, _ := s.status()
	return seen.pid
}

func TestUsersShareOneProcessThatEndsWithTheLast(t *testing.T) {
	s := newService(t)
	uses, pids := make([]*Use, 6), make([]int, 6)
	var group sync.WaitGroup
	for i := range uses {
		group.Go(func() { uses[i], pids[i] = use(t, s), pid(s) })
	}
	group.Wait()
	for i, u := range uses {
		if pids[i] == 0 || pids[i] != pid(s) {
			t.Errorf("user %d met the process %d, and now it is %d", i, pids[i], pid(s))
		}
		u.Close()
	}
	if pid(s) != 0 {
		t.Error("the process outlived its last user")
	}
}

func TestTheProcessEndsWhenItsLastUserIsKilled(t *testing.T) {
	u := use(t, newService(t))
	defer u.Close()
	// This is all that a user's death does.
	_ = u.users.Close()
	select {
	case <-u.Gone():
	case <-time.After(3 * time.Minute):
		t.Error("it still runs")
	}
}

func TestAProcessThatRunsUntilStoppedIsUsedAndNeverStopped(t *testing.T) {
	s := newService(t)
	instance, err := s.Register(UntilStopped)
	if err != nil {
		t.Fatal(err)
	}
	instance.Ready()
	use(t, s).Close()
	if _, err := s.Register(UntilStopped); pid(s) != os.Getpid() || !errors.Is(err, ErrAlreadyRunning) {
		t.Errorf("the service's pid is %d, and a second process gets %v", pid(s), err)
	}
}

func TestAFailedStartShowsItsLog(t *testing.T) {
	var log strings.Builder
	_, err := newService(t).Use(t.Context(), exec.Command("sh", "-c", "echo the cause >&2; exit 1"), &log)
	if !errors.Is(err, ErrStartFailed) || log.String() != "the cause\n" {
		t.Errorf("got %v, with the log %q", err, log.String())
	}
}
