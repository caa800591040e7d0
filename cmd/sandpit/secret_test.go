package main

import (
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/cmd/internal/terminal"
	"github.com/sandpit-run/sandpit/worker/secrets"
)

func TestASecretsValueAsPeopleSaveIt(t *testing.T) {
	largest := strings.Repeat("k", secrets.MaxValueBytes)
	for input, want := range map[string]string{
		"k 1": "k 1", "k 1\n": "k 1", "\ufeffk 1\r\n\r\n": "k 1", " k 1\t\n": "k 1", "\xff\xfek\x00 \x001\x00\r\x00\n\x00": "k 1", largest + "\r\n": largest,
	} {
		if got, err := readSecret(t.Context(), terminal.Console{Stdin: strings.NewReader(input)}); got != want || err != nil {
			t.Errorf("%.20q gave %.20q, %v", input, got, err)
		}
	}
	for input, want := range map[string]string{
		"\n": "empty", "hunter2\nX-Other: 1": "several lines", "hunter2\u200b": "character 8", "hunter2\x00": "character 8",
		largest + "k": "16 KiB", "hunter2" + strings.Repeat(" ", 2*secrets.MaxValueBytes) + "more": "16 KiB",
	} {
		_, err := readSecret(t.Context(), terminal.Console{Stdin: strings.NewReader(input)})
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%.20q gave %v, want %q", input, err, want)
		}
	}
}
