package jobs

import (
	"github.com/sandpit-run/sandpit/jobs/internal/strictjson"
)

const (
	maxSecrets          = 16
	maxSecretNameLength = 64
)

// CheckSecret returns an *InvalidError unless name is 1 to 64 of A-Z, a-z, 0-9, _ and -.
func CheckSecret(name string) error { return checkName("secret", name, maxSecretNameLength) }

func checkSecrets(names []string, env map[string]string) error {
	return checkEach("secrets", names, maxSecrets, func(field, name string) error {
		if _, set := env[name]; set {
			return invalid(strictjson.Member("env", name), "is also in secrets, which sets that variable to a placeholder")
		}
		return checkName(field, name, maxSecretNameLength)
	})
}
