package docker

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/docker/docker/client"
)

// defaultContext stands for DOCKER_HOST, or else the local socket.
const defaultContext = "default"

// configDir is where the docker command keeps its settings.
func configDir() string {
	home, _ := os.UserHomeDir() // A service may have none, and then it has no settings.
	return cmp.Or(os.Getenv("DOCKER_CONFIG"), filepath.Join("/", home, ".docker"))
}

// currentContext chooses as the docker command does, which also carries on without a config file that it cannot read.
func currentContext() string {
	if os.Getenv(client.EnvOverrideHost) != "" {
		return defaultContext
	}
	var config struct{ CurrentContext string }
	_ = readJSON(filepath.Join(configDir(), "config.json"), &config)
	return cmp.Or(os.Getenv("DOCKER_CONTEXT"), config.CurrentContext, defaultContext)
}

// withContext gives a client the address and the certificates of a context.
func withContext(name string) client.Opt {
	return func(api *client.Client) error {
		store, id := filepath.Join(configDir(), "contexts"), fmt.Sprintf("%x", sha256.Sum256([]byte(name)))
		var meta struct {
			Endpoints struct {
				Docker struct {
					Host          string
					SkipTLSVerify bool
				}
			}
		}
		if err := readJSON(filepath.Join(store, "meta", id, "meta.json"), &meta); err != nil {
			return fmt.Errorf("%w; choose one that `docker context ls` shows", err)
		}
		endpoint := meta.Endpoints.Docker
		switch {
		case strings.HasPrefix(endpoint.Host, "ssh://"):
			return errors.New("ssh is not supported: forward the daemon's socket, and set DOCKER_HOST")
		case endpoint.SkipTLSVerify:
			return errors.New("skip-tls-verify is not supported: give the context the daemon's CA")
		}
		if err := client.WithHost(endpoint.Host)(api); err != nil {
			return err
		}
		tlsFile := func(name string) string {
			path := filepath.Join(store, "tls", id, "docker", name)
			if _, err := os.Stat(path); errors.Is(err, os.ErrNotExist) {
				return ""
			}
			return path
		}
		if ca, cert := tlsFile("ca.pem"), tlsFile("cert.pem"); ca != "" || cert != "" {
			return client.WithTLSClientConfig(ca, cert, tlsFile("key.pem"))(api)
		}
		return nil
	}
}

func readJSON(path string, into any) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return json.Unmarshal(text, into)
}
