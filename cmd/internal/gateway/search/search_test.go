package search_test

import (
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/gateway/search"
)

func TestAnOperatorsProfileIsNotTakenForAnAlias(t *testing.T) {
	for written, want := range map[string]string{"py": "python", "R": "r", "rb": "rb", "jvm": "jvm", "php": "php"} {
		if got := search.Language(written); got != want {
			t.Errorf("%s: got %s, want %s", written, got, want)
		}
	}
}
