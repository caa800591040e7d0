package worker_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/sandpit-run/sandpit/worker"
)

// FuzzParseQueues holds that each entry gives one queue, whatever the spaces and the other entries, and that none is listed twice.
func FuzzParseQueues(f *testing.F) {
	f.Add("default, a:2,b:1:3,")
	f.Add("a,a:0")
	f.Fuzz(func(t *testing.T, list string) {
		got, err := worker.ParseQueues(list)
		if err != nil {
			return
		}
		var want []worker.Queue
		for entry := range strings.SplitSeq(list, ",") {
			alone, _ := worker.ParseQueues(" " + strings.ReplaceAll(entry, ":", " : ") + "\r\n")
			want = append(want, alone...)
		}
		names := map[string]bool{}
		for _, queue := range got {
			if names[queue.Name] || queue.Name == "" || strings.ContainsAny(queue.Name, ".> \t\r\n") || queue.Weight < 0 || queue.Cap < 0 {
				t.Fatalf("got %+v", got)
			}
			names[queue.Name] = true
		}
		if !slices.Equal(got, want) {
			t.Fatalf("got %+v, and one at a time %+v", got, want)
		}
	})
}
