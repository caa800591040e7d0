package worker

import (
	"slices"
	"testing"
)

func TestQueueListsAreRead(t *testing.T) {
	queues, err := ParseQueues(" chat:5 , batch:1:3,default,")
	if err != nil || !slices.Equal(queues, QueueList{{"chat", 5, 0}, {"batch", 1, 3}, {"default", 1, 0}}) {
		t.Fatalf("got %v, %v", queues, err)
	}
	for _, bad := range []string{"", "a.b", "a:0", "a:x", "a:1:2:3", "a,a", "*,*", "a.*", "*/", "a[", "[]", "*[a-]", `\*`, "a *", "{a,b}"} {
		if _, err := ParseQueues(bad); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func TestANameComesBeforeGlobsAndTheFirstGlobBeforeOthers(t *testing.T) {
	list, err := ParseQueues("team-?:2:4, team-*:3, [^t]*-ci, team-a:9")
	if err != nil {
		t.Fatal(err)
	}
	for _, want := range []Queue{{"team-a", 9, 0}, {"team-b", 2, 4}, {"team-bc", 3, 0}, {"web-ci", 1, 0}} {
		if got, _ := list.find(want.Name); got != want {
			t.Errorf("got %v, want %v", got, want)
		}
	}
	if list.Has("test-ci") || list.Has("Team-a") || !slices.Equal(list.Names(), []string{"team-a"}) {
		t.Errorf("%v has too much; it names %v", list, list.Names())
	}
	if names := append(list, Queue{Name: "*"}).Names(); !slices.Equal(names, []string{"team-a", "default"}) {
		t.Errorf("with * it names %v", names)
	}
}
