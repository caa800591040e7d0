package fusion

import (
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/sandpit-run/sandpit/jobs"
)

func ran(status jobs.Status, took time.Duration) jobs.Result {
	return jobs.Result{Status: status, Steps: []jobs.StepResult{{WallMS: float64(took.Milliseconds())}}}
}

var passed, looped = ran(jobs.StatusSucceeded, time.Millisecond), ran(jobs.StatusTimeout, 10*time.Second)

// cases are those of one program that have not ended.
type cases []*turn

// send is for workers with 4 slots, and memory for 16 cases.
func send(s *Shares, program uint64, count int) *cases {
	var sent cases
	for range count {
		sent = append(sent, s.join(demand{queue: "q", program: program, memoryMB: 100, slots: 4, totalMemoryMB: 1600}))
	}
	return &sent
}

func (c *cases) wantOut(t *testing.T, what string, want int) {
	t.Helper()
	out := 0
	for _, turn := range *c {
		if turn.hasCome() {
			out++
		}
	}
	if out != want {
		t.Fatalf("%s: %d cases are out, want %d", what, out, want)
	}
}

func (c *cases) endFirst(result jobs.Result) {
	(*c)[0].end(result)
	*c = (*c)[1:]
}

func TestEndlessLoopsLeaveRoomForTheNextProgram(t *testing.T) {
	var s Shares
	loop := send(&s, 0, 50)
	loop.wantOut(t, "a lone program", 2)
	second := send(&s, 9, 50)
	second.wantOut(t, "a second loop", 1)
	right := send(&s, 1, 20)
	right.wantOut(t, "a new program", 1)
	right.endFirst(passed)
	right.wantOut(t, "a quick program", 3)
	for len(*right) > 0 {
		right.endFirst(passed)
	}
	loop.wantOut(t, "the loop", 2)

	loops := []*cases{loop, second}
	for program := range uint64(4) {
		loops = append(loops, send(&s, 2+program, 50))
	}
	for range 2 {
		for _, loop := range loops {
			if (*loop)[0].hasCome() {
				loop.endFirst(looped)
			}
		}
	}
	holding := 0
	for _, p := range s.lines["q"].programs {
		holding += p.holding
	}
	if holding != 3 {
		t.Errorf("six programs that have timed out hold %d of 4 slots", holding)
	}
}

func TestAProgramThatTimedOutStillGetsSomeTurns(t *testing.T) {
	var s Shares
	loop := send(&s, 0, 10)
	for program := range uint64(8) {
		send(&s, 1+program, 10)
	}
	for range 5 {
		loop.endFirst(looped)
	}
	loop.wantOut(t, "beside many others", 1)
}

func TestSleepersAreLetThroughUntilMemoryIsShort(t *testing.T) {
	var s Shares
	sleepers := send(&s, 0, 40)
	for _, turn := range *sleepers {
		if turn.hasCome() {
			turn.sentAs("sleeper")
			s.Rested("other", "sleeper")
			s.Rested("q", "sleeper")
			s.Rested("q", "sleeper")
		}
	}
	sleepers.wantOut(t, "sleepers", 12)
	right := send(&s, 1, 20)
	right.endFirst(passed)
	right.wantOut(t, "a quick program beside them", 3)
}

// rest has every case that is let through come to rest.
func (c *cases) rest(s *Shares) {
	for _, turn := range *c {
		if turn.hasCome() {
			turn.sentAs("sleeper")
			s.Rested("q", "sleeper")
		}
	}
}

func TestSleepersLeaveMemoryToASlowProgram(t *testing.T) {
	var s Shares
	sleepers := send(&s, 0, 40)
	sleepers.rest(&s)
	right := send(&s, 1, 20)
	right.endFirst(ran(jobs.StatusSucceeded, 1200*time.Millisecond))
	right.wantOut(t, "a slow program, in the memory that is kept", 3)
	for range 12 {
		sleepers.endFirst(looped)
		sleepers.rest(&s)
	}
	sleepers.wantOut(t, "sleepers, while another program waits", 6)
}

func TestAQuickFirstCaseWinsSleepersNoMemory(t *testing.T) {
	var s Shares
	sleepers := send(&s, 0, 50)
	sleepers.endFirst(passed)
	sleepers.rest(&s)
	sleepers.wantOut(t, "sleepers", 12)
}

func TestPaceIsWhatTheProgramDid(t *testing.T) {
	starved := ran(jobs.StatusSucceeded, 5*time.Second)
	starved.Steps[0].StarvedMS = 4900
	for want, result := range map[pace]jobs.Result{quick: starved, timedOut: {Status: jobs.StatusRunning}, untried: {Status: jobs.StatusQueued}} {
		var p program
		if p.learn(result); p.pace != want {
			t.Errorf("after %+v the pace is %d, want %d", result, p.pace, want)
		}
	}
}

func TestAQuickProgramWidensInALongQueue(t *testing.T) {
	var s Shares
	right, late := send(&s, 0, 20), passed
	late.QueueMS = 5000
	for range 3 {
		right.endFirst(late)
	}
	right.wantOut(t, "after one round", 9)
}

func TestOnlyASlowProgramIsRememberedAndNotForLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s Shares
		remembered := func() bool {
			synctest.Wait()
			s.mutex.Lock()
			defer s.mutex.Unlock()
			return len(s.lines) > 0
		}
		if send(&s, 0, 1).endFirst(passed); remembered() {
			t.Error("a quick program is remembered")
		}
		send(&s, 0, 1).endFirst(looped)
		time.Sleep(rememberSlow / 2)
		again := send(&s, 0, 1)
		time.Sleep(rememberSlow)
		if again.endFirst(jobs.Result{}); !remembered() {
			t.Error("a slow program is forgotten")
		}
		if time.Sleep(rememberSlow); remembered() {
			t.Error("a slow program is remembered for good")
		}
	})
}

func TestNoCaseWaitsBesideIdleWorkersAndNothingIsLeft(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var s Shares
		var open []*turn
		slots := rapid.IntRange(0, 9).Draw(t, "slots")
		for range rapid.IntRange(1, 60).Draw(t, "events") {
			if len(open) == 0 || rapid.Bool().Draw(t, "a case comes") {
				open = append(open, s.join(demand{
					program: rapid.Uint64Range(0, 3).Draw(t, "program"), memoryMB: rapid.IntRange(1, 1500).Draw(t, "memory"), slots: slots, totalMemoryMB: 1000,
				}))
			} else {
				i := rapid.IntRange(0, len(open)-1).Draw(t, "case")
				open[i].end(rapid.SampledFrom([]jobs.Result{{}, passed, looped, ran(jobs.StatusFailed, time.Minute)}).Draw(t, "result"))
				open = append(open[:i], open[i+1:]...)
			}
			anyOut := len(open) == 0
			for _, turn := range open {
				anyOut = anyOut || turn.hasCome()
			}
			if !anyOut {
				t.Fatalf("%d cases wait, and none is out", len(open))
			}
		}
		for _, turn := range open {
			turn.end(passed)
			turn.end(passed)
		}
		for _, l := range s.lines {
			for _, p := range l.programs {
				if p.out != 0 || p.holding != 0 || p.memoryMB != 0 || len(p.waiting) != 0 || p.forget == nil {
					t.Fatalf("left: %+v", p)
				}
			}
		}
	})
}

func TestTheCasesOfAProgramHaveOneKey(t *testing.T) {
	key := func(code, stdin, file string) uint64 {
		return programKey(jobs.Job{Language: "python", Code: code, Stdin: stdin, Files: []jobs.File{{Path: "f", Base64: []byte(file)}}})
	}
	if key("f = 1\n\nassert f == 1", "a", "") != key("f = 1\n\nassert f > 0", "b", "") {
		t.Error("two cases of a program differ")
	}
	if key("f = 1", "", "") == key("f = 2", "", "") || key("import f", "", "1") == key("import f", "", "2") {
		t.Error("two programs are alike")
	}
}
