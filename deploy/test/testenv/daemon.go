package testenv

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes/docker"
)

// DockerSocket is the path of the machine's Docker daemon.
func DockerSocket() string {
	engine, err := docker.New(docker.Config{})
	if err != nil {
		panic(err) // No test that needs Docker can run.
	}
	return strings.TrimPrefix(engine.Address(), "unix://")
}

var daemon = &http.Client{Timeout: Patience, Transport: &http.Transport{
	DisableKeepAlives: true,
	DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", DockerSocket())
	},
}}

// askDocker uses the API, as tests poll and the docker command takes 60 ms of CPU to start. answer may be nil.
func askDocker(method, path string, answer any) error {
	request, err := http.NewRequest(method, "http://docker"+path, nil)
	if err != nil {
		return err
	}
	response, err := daemon.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode >= http.StatusMultipleChoices {
		err = fmt.Errorf("docker: %s %s: %s: %s", method, path, response.Status, body)
	}
	if err != nil || answer == nil {
		return err
	}
	return json.Unmarshal(body, answer)
}
