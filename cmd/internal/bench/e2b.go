package bench

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

// throughE2B times one command in one live sandbox, as a job over HTTP and as E2B's SDKs send it. Both are recorded.
func throughE2B(ctx context.Context, s *stack) error {
	gateway, err := s.service(ctx, "serve")
	if err != nil {
		return err
	}
	if _, err := s.service(ctx, "worker"); err != nil {
		return err
	}
	if _, err := s.succeed(ctx, jobs.Job{Language: "dockerfile", Code: "FROM sandpit/bash", BuildTemplate: &jobs.TemplateBuild{Name: "bench"}}); err != nil {
		return err
	}
	id, token, err := s.createOverE2B(ctx, gateway)
	if err != nil {
		return err
	}
	argv := []string{"/bin/bash", "-l", "-c", "echo ok"}
	job, jobErr := json.Marshal(jobs.Job{Language: "bash", Sandbox: id, Command: jobs.Command{Argv: argv}})
	start, err := json.Marshal(map[string]any{"process": map[string]any{"cmd": argv[0], "args": argv[1:]}, "stdin": false})
	if err = cmp.Or(jobErr, err); err != nil {
		return err
	}
	start = append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(start))), start...)
	header := http.Header{"E2b-Sandbox-Id": {id}, "X-Access-Token": {token}, "Content-Type": {"application/connect+json"}, "Connect-Timeout-Ms": {"60000"}}
	doors := []struct {
		call func(context.Context) ([]byte, error)
		says string
	}{
		{func(ctx context.Context) ([]byte, error) {
			return s.request(ctx, http.MethodPost, gateway.url+"/v1/jobs?wait=true", job)
		}, `"stdout":"ok\n"`},
		{func(ctx context.Context) ([]byte, error) {
			return send(ctx, http.MethodPost, gateway.url+"/process.Process/Start", start, header.Clone())
		}, `"stdout":"` + base64.StdEncoding.EncodeToString([]byte("ok\n"))},
	}
	// The two take turns, so that both meet the same machine, and neither waits for the other's command.
	times, err := together(ctx, 2*s.count(100), 1, func(ctx context.Context, number int) (float64, error) {
		door, began := doors[number%2], time.Now()
		answer, err := door.call(ctx)
		if err == nil && !bytes.Contains(answer, []byte(door.says)) {
			err = fmt.Errorf("the command's answer is wrong: %.300q", answer)
		}
		return millisecondsSince(began), err
	})
	if err != nil {
		return err
	}
	var byDoor [2]sample
	for number, ms := range times {
		byDoor[number%2] = append(byDoor[number%2], ms)
	}
	s.record("p50 of a command as a job over HTTP", byDoor[0].median(), "ms")
	s.record("p50 of a command through E2B's API", byDoor[1].median(), "ms")
	s.record("E2B's API / ours", byDoor[1].median()/byDoor[0].median(), "x", atMost(1.3))
	return nil
}

func (s *stack) createOverE2B(ctx context.Context, gateway *process) (id, token string, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, gateway.url+"/sandboxes", bytes.NewBufferString(`{"templateID": "bench", "timeout": 3600}`))
	if err != nil {
		return "", "", err
	}
	request.Header.Set("X-Api-Key", s.settings["E2B_API_KEY"])
	response, err := httpClient.Do(request)
	if err != nil {
		return "", "", err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	var created struct{ SandboxID, EnvdAccessToken string }
	if err == nil && (response.StatusCode != http.StatusCreated || json.Unmarshal(answer, &created) != nil) {
		err = fmt.Errorf("create a sandbox: %s: %.200s", response.Status, answer)
	}
	return created.SandboxID, created.EnvdAccessToken, err
}
