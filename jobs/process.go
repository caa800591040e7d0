package jobs

import "time"

// Process asks for a program that runs in the background of a live sandbox. It belongs to the sandbox, and outlives its caller.
type Process struct {
	Command Command `json:"command"`
	// Cwd defaults to the sandbox's working folder, and may start with ~.
	Cwd  string            `json:"cwd,omitempty"`
	User string            `json:"user,omitempty"`
	Env  map[string]string `json:"env,omitempty"`
	// Tag is a name to find it by, which no other running process may have.
	Tag string `json:"tag,omitempty"`
	// Terminal puts all three streams on a new terminal, whose output counts as stdout.
	Terminal *Terminal `json:"terminal,omitempty"`
	// OpenStdin lets it be sent input, as a terminal does. Otherwise its stdin is empty.
	OpenStdin bool `json:"open_stdin,omitempty"`
	// TimeoutS is the time after which it is killed. By default it has no limit.
	TimeoutS float64 `json:"timeout_s,omitempty"`
	// Labels go to its entry in the history.
	Labels map[string]string `json:"labels,omitempty"`
}

// Terminal is a terminal's size in characters.
type Terminal struct {
	Rows    uint16 `json:"rows"`
	Columns uint16 `json:"columns"`
}

// ProcessState is a process as it stands.
type ProcessState struct {
	// ID is never used again in its sandbox. PID is the number that programs in there see.
	ID        uint32    `json:"id"`
	PID       int       `json:"pid"`
	Tag       string    `json:"tag,omitempty"`
	Command   []string  `json:"command"`
	Cwd       string    `json:"cwd"`
	User      string    `json:"user"`
	Terminal  bool      `json:"terminal"`
	StartedAt time.Time `json:"started_at"`
	// Written counts its output so far, both streams together, and so is the offset of what comes next.
	Written int64 `json:"written"`
	Ended   bool  `json:"ended"`
	// Context marks the interpreter of a context. Its tag starts with "context/".
	Context bool `json:"context,omitempty"`
}

// ProcessOutput is a piece of what a process wrote. An offset past the end of the piece before shows that output was lost.
type ProcessOutput struct {
	Offset int64  `json:"offset"`
	Stderr bool   `json:"stderr,omitempty"`
	Data   []byte `json:"data"`
}

// ProcessExit is how a process ended.
type ProcessExit struct {
	// ExitCode is -1 if a signal ended it.
	ExitCode int    `json:"exit_code"`
	Signal   string `json:"signal,omitempty"`
	// Limit is the one that it ran into, if any: time, memory, disk or processes.
	Limit  string  `json:"limit,omitempty"`
	WallMS float64 `json:"wall_ms"`
	CPUMS  float64 `json:"cpu_ms"`
}

// Validate checks all that holds in any sandbox. An error is an *InvalidError.
func (p Process) Validate() error {
	switch {
	case p.Command.IsZero():
		return invalid("command", "is required")
	case p.Terminal != nil && (p.Terminal.Rows == 0 || p.Terminal.Columns == 0):
		return invalid("terminal", "needs rows and columns, each from 1 to 65535")
	}
	return firstError(
		p.Command.check("command"),
		Job{User: p.User, Cwd: p.Cwd}.checkEnvironment(),
		checkEnv("env", p.Env),
		checkText("tag", p.Tag, maxNameBytes),
		checkRange("timeout_s", p.TimeoutS, 0.001, MaxTTLS),
		checkLabels(p.Labels),
	)
}
