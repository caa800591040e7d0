package migrations_test

import (
	"crypto/sha256"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/migrations"
)

// A database that has run a migration never runs it again, so an edit would reach only new ones.
func TestReleasedMigrationsAreUnchanged(t *testing.T) {
	pinned, err := os.ReadFile("released.sha256")
	if err != nil || len(pinned) == 0 {
		t.Fatalf("no migration is pinned: %v", err)
	}
	for line := range strings.Lines(string(pinned)) {
		hash, name, _ := strings.Cut(strings.TrimSpace(line), "  ")
		content, err := migrations.Files.ReadFile(name)
		if err != nil || fmt.Sprintf("%x", sha256.Sum256(content)) != hash {
			t.Errorf("%s has been released, and is changed or gone; put the change in a new migration", name)
		}
	}
}
