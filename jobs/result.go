package jobs

import "time"

// Status says how a job stands, and whose fault its end was. The list is closed.
type Status string

// The statuses.
const (
	StatusQueued      Status = "queued"
	StatusRunning     Status = "running"
	StatusSucceeded   Status = "succeeded"
	StatusFailed      Status = "failed"
	StatusTimeout     Status = "timeout"
	StatusOutOfMemory Status = "out_of_memory"
	StatusRejected    Status = "rejected"
	StatusCancelled   Status = "cancelled"
	StatusExpired     Status = "expired"
	StatusError       Status = "error"
)

// Finished reports whether the status is final.
func (s Status) Finished() bool { return s != "" && s != StatusQueued && s != StatusRunning }

// Values of Result.Reason. The list is open: expect others.
const (
	ReasonExit         = "exit"
	ReasonSignal       = "signal"
	ReasonBuildFailed  = "build_failed"
	ReasonDiskFull     = "disk_full"
	ReasonProcessLimit = "process_limit"
	ReasonTimeLimit    = "time_limit"
	ReasonCPULimit     = "cpu_limit"
	ReasonWrongAnswer  = "wrong_answer"
	ReasonSkipped      = "skipped"
	ReasonMemoryLimit  = "memory_limit"
	ReasonInvalidJob   = "invalid_job"
	ReasonIDConflict   = "id_conflict"
	ReasonCancelled    = "cancelled"
	ReasonNotStarted   = "not_started"
	ReasonWorkerLost   = "worker_lost"
	ReasonSandboxLost  = "sandbox_lost"
	ReasonStarved      = "starved"
	ReasonSandboxEnded = "sandbox_ended"
	// ReasonSandboxPaused is of a job that was stopped as its sandbox's time was up.
	ReasonSandboxPaused = "sandbox_paused"
	// ReasonQuotaExceeded is of a job, or a live sandbox, whose queue has spent a budget.
	ReasonQuotaExceeded = "quota_exceeded"
)

// Result is the outcome of a job, or its state while it is queued or running.
type Result struct {
	ID     string            `json:"id"`
	Queue  string            `json:"queue"`
	Labels map[string]string `json:"labels"`
	Status Status            `json:"status"`
	// Message says why, whenever the job did not succeed.
	Message string `json:"message"`
	Reason  string `json:"reason"`

	// ExitCode, Signal and Output are those of the last step that ran.
	ExitCode *int    `json:"exit_code"`
	Signal   *string `json:"signal"`
	Output

	Steps []StepResult `json:"steps"`
	// Tests has an entry for each of the job's, in order. The last step is then the first test that did not pass, or else the last test.
	Tests       []TestResult `json:"tests,omitempty"`
	TestsPassed *int         `json:"tests_passed,omitempty"`
	// Displays is what a context showed, in order, and Cell the rest of what it has to say.
	Displays []Display `json:"displays,omitempty"`
	Cell     *Cell     `json:"cell,omitempty"`

	Artifacts []Artifact `json:"artifacts"`
	// ArtifactsOmitted says why files that matched were left out, if any were.
	ArtifactsOmitted string     `json:"artifacts_omitted,omitempty"`
	Egress           []Egress   `json:"egress"`
	EgressDropped    int        `json:"egress_dropped,omitempty"`
	Workspace        *Workspace `json:"workspace,omitempty"`

	Language string `json:"language"`
	Runtime  string `json:"runtime"`
	Image    string `json:"image"`
	// Template is the one that the job ran in, as name:version.
	Template string `json:"template,omitempty"`
	Sandbox  string `json:"sandbox,omitempty"`
	// Caches maps each mounted cache to its version.
	Caches   map[string]string `json:"caches"`
	Worker   string            `json:"worker"`
	Attempts int               `json:"attempts"`
	Warm     bool              `json:"warm"`
	Reused   bool              `json:"reused"`

	QueueMS      float64 `json:"queue_ms"`
	RunMS        float64 `json:"run_ms"`
	CPUMS        float64 `json:"cpu_ms"`
	PeakMemoryMB float64 `json:"peak_memory_mb"`
	// StageMS is where the worker's time went before the commit, by stage.
	StageMS map[string]float64 `json:"stage_ms,omitempty"`

	// OutputExpired is set once output and artifacts have passed their retention.
	OutputExpired bool `json:"output_expired,omitempty"`
	// Object names the whole result in the queue's object store, when it did not fit one message.
	Object string `json:"object,omitempty"`
}

// Output is what a step wrote. Past the limit, the first and last halves are kept.
type Output struct {
	Stdout string `json:"stdout"`
	Stderr string `json:"stderr"`
	// StdoutBase64 and StderrBase64 hold the exact bytes when those are not valid UTF-8.
	StdoutBase64  []byte `json:"stdout_base64,omitempty"`
	StderrBase64  []byte `json:"stderr_base64,omitempty"`
	StdoutDropped int64  `json:"stdout_dropped"`
	StderrDropped int64  `json:"stderr_dropped"`
}

// Display maps media types to content: base64 for a binary type, and text, also for JSON, otherwise.
type Display map[string]string

// Cell describes one run of code in a context.
type Cell struct {
	// Count is 1 for the first in a context, and again after its interpreter was lost.
	Count int `json:"count"`
	// Value is the index in Displays of the last expression's value, if it had one.
	Value *int `json:"value,omitempty"`
	// ErrorName and ErrorValue describe an exception that was not caught, whose traceback ends stderr.
	ErrorName  string `json:"error_name,omitempty"`
	ErrorValue string `json:"error_value,omitempty"`
	// TracebackBytes is that traceback's length.
	TracebackBytes int `json:"traceback_bytes,omitempty"`
	// DisplaysDropped counts those that were past the limit.
	DisplaysDropped int `json:"displays_dropped,omitempty"`
	// Lost is set if the interpreter ended, and its variables with it.
	Lost bool `json:"lost,omitempty"`
}

// StepResult is the outcome of one step. The last step's output is in the Result instead.
type StepResult struct {
	Name string `json:"name"`
	Kind Kind   `json:"kind"`
	// Rule is the build detection rule that matched, if one did.
	Rule     string  `json:"rule,omitempty"`
	Status   Status  `json:"status"`
	Reason   string  `json:"reason,omitempty"`
	ExitCode *int    `json:"exit_code"`
	Signal   *string `json:"signal"`
	Output
	Limits       Limits  `json:"limits"`
	WallMS       float64 `json:"wall_ms"`
	CPUMS        float64 `json:"cpu_ms"`
	ThrottledMS  float64 `json:"throttled_ms"`
	PeakMemoryMB float64 `json:"peak_memory_mb"`
	// StarvedMS is how long the host kept the step from CPU that it was owed.
	StarvedMS float64 `json:"starved_ms"`
	// Cached is set if the build's output came from an identical earlier build of this queue.
	Cached bool `json:"cached"`
}

// Artifact is a returned file. A large one has Object instead of Base64.
type Artifact struct {
	Path   string `json:"path"`
	Size   int64  `json:"size"`
	Base64 []byte `json:"base64,omitzero"`
	Object string `json:"object,omitempty"`
}

// Egress sums up a job's connections to one host and port that met the same decision.
type Egress struct {
	Host          string `json:"host"`
	Port          int    `json:"port"`
	Allowed       bool   `json:"allowed"`
	Reason        string `json:"reason"`
	Count         int    `json:"count"`
	BytesSent     int64  `json:"bytes_sent"`
	BytesReceived int64  `json:"bytes_received"`
}

// Workspace says whether the workspace was kept, and if not, why.
type Workspace struct {
	Kept      bool       `json:"kept"`
	Bytes     int64      `json:"bytes"`
	ExpiresAt *time.Time `json:"expires_at"`
	Reason    string     `json:"reason"`
}

// Frame is a piece of a job's live output.
type Frame struct {
	// Seq rises from frame to frame, and lets a reader resume. The client fills it in from the stream.
	Seq uint64 `json:"seq,omitempty"`
	// Type is "start" (a try begins: what came before is void), "stdout", "stderr" or "end".
	Type string `json:"type"`
	// Epoch rises with each try. The client leaves out a frame whose epoch is below one already seen.
	Epoch   int64 `json:"epoch"`
	Attempt int   `json:"attempt"`
	// Step counts from 0.
	Step int `json:"step"`
	// Data holds text; Base64 replaces it for bytes that are not valid UTF-8.
	Data   string `json:"data,omitempty"`
	Base64 []byte `json:"base64,omitempty"`
	// Status is set on the "end" frame.
	Status Status `json:"status,omitempty"`
}

// The types of Frame.
const (
	FrameStart  = "start"
	FrameStdout = "stdout"
	FrameStderr = "stderr"
	FrameEnd    = "end"
)
