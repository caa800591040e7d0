package bench

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/sandpit-run/sandpit/runtimes/poll"
)

// process is a sandpit that the stack started.
type process struct {
	cmd    *exec.Cmd
	log    string
	url    string
	exited chan struct{}
}

// environment keeps the user's own SANDPIT_ settings out, as they could name real servers.
func (s *stack) environment(extra []string) []string {
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "SANDPIT_") })
	for name, value := range s.settings {
		env = append(env, name+"="+value)
	}
	return slices.Concat(env, s.Env, extra)
}

func (s *stack) start(env []string, args ...string) (*process, error) {
	log, err := os.CreateTemp(s.dir, args[0]+"-*.log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	p := &process{cmd: exec.Command(s.Program, args...), log: log.Name(), exited: make(chan struct{})}
	p.cmd.Env, p.cmd.Stdout, p.cmd.Stderr = s.environment(env), log, log
	// Ctrl-C reaches only the benchmark, which then stops them in order.
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		defer close(p.exited)
		_ = p.cmd.Wait() // await reports an early exit
	}()
	s.processes = append(s.processes, p)
	return p, nil
}

func output(command *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	command.Stdout, command.Stderr = &stdout, &stderr
	if err := command.Run(); err != nil {
		return stdout.String(), fmt.Errorf("%s: %w: %s", command.Args[0], err, lastLine(stderr.String()))
	}
	return stdout.String(), nil
}

func lastLine(text string) string {
	text = strings.TrimSpace(text)
	return text[strings.LastIndexByte(text, '\n')+1:]
}

func (p *process) await(ctx context.Context, ready func() bool) error {
	return poll.Every(ctx, 50*time.Millisecond, func() (bool, error) {
		if ready() {
			return true, nil
		}
		select {
		case <-p.exited:
			log, _ := os.ReadFile(p.log)
			return false, fmt.Errorf("sandpit %s stopped: %s", p.cmd.Args[1], lastLine(string(log)))
		default:
			return false, nil
		}
	})
}

func (p *process) stop() {
	_ = p.cmd.Process.Signal(syscall.SIGTERM) // it may have exited
	select {
	case <-p.exited:
	case <-time.After(time.Minute):
		_ = p.cmd.Process.Kill()
		<-p.exited
	}
}

// httpClient keeps a connection for each caller, and uses no proxy.
var httpClient = &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 4096}}

// request calls one of the stack's own processes.
func (s *stack) request(ctx context.Context, method, url string, body []byte) ([]byte, error) {
	return send(ctx, method, url, body, http.Header{"Authorization": {"Bearer " + s.settings["SANDPIT_TOKEN"]}})
}

func send(ctx context.Context, method, url string, body []byte, header http.Header) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header = header
	response, err := httpClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s %s: %s: %.200s", method, request.URL.Path, response.Status, answer)
	}
	return answer, err
}
