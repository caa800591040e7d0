package jobs

// DefaultQueue is the queue of a job that names none.
const DefaultQueue = "default"

// Job is one piece of work. A zero field takes its default.
type Job struct {
	// ID is unique in its queue, and is the idempotency key.
	ID    string `json:"id,omitempty"`
	Queue string `json:"queue,omitempty"`

	Language string `json:"language"`
	// Code is saved as the language's main file, built if need be, and run.
	Code string `json:"code,omitempty"`
	// Command runs instead of the language's own steps.
	Command   Command `json:"command,omitzero"`
	Kind      Kind    `json:"kind,omitempty"`
	BuildOnly bool    `json:"build_only,omitempty"`
	Steps     []Step  `json:"steps,omitempty"`

	// Template is one of the queue's, as name or name:version, and Image an OCI image that the operator allows.
	// Either takes the place of the language's image.
	Template string `json:"template,omitempty"`
	Image    string `json:"image,omitempty"`
	// Cwd is the working folder of Command and Steps.
	Cwd string `json:"cwd,omitempty"`
	// User is a user of the image, or root.
	User string `json:"user,omitempty"`
	// WritableRoot lets the job change any file of its image, in a private layer.
	WritableRoot bool `json:"writable_root,omitempty"`

	// Sandbox names the live sandbox of the queue to run in. Language then defaults to the sandbox's.
	Sandbox string `json:"sandbox,omitempty"`
	// Context runs Code in the sandbox's lasting interpreter of this name and language, which is made on first use.
	Context string `json:"context,omitempty"`

	// BuildTemplate makes the job the build of a template.
	BuildTemplate *TemplateBuild `json:"build_template,omitempty"`

	Files []File `json:"files,omitempty"`
	// Stdin or StdinBase64 is the input of the last step.
	Stdin       string            `json:"stdin,omitempty"`
	StdinBase64 []byte            `json:"stdin_base64,omitempty"`
	Env         map[string]string `json:"env,omitempty"`
	// Artifacts are globs of the workspace files and folders to return. A folder stands for all files below it, and a glob
	// that ends in a slash matches only folders. With * in its last part, a glob takes folders only if it matches no file.
	// A link to a file in the workspace counts as that file. One to a folder is entered only if it is named before any wildcard.
	Artifacts []string `json:"artifacts,omitempty"`

	// Tests has the last step run once for each, from the files that the steps before it leave.
	Tests []Test `json:"tests,omitempty"`
	Check Check  `json:"check,omitzero"`
	// StopOnFailure skips the tests after the first that does not pass.
	StopOnFailure bool `json:"stop_on_failure,omitempty"`

	Limits      Limits   `json:"limits,omitzero"`
	BuildLimits Limits   `json:"build_limits,omitzero"`
	Network     *Network `json:"network,omitempty"`
	Runtime     string   `json:"runtime,omitempty"`
	// Secrets names secrets of the queue. The proxy adds each to the requests for its hosts, which the job may then reach.
	// The program has only a placeholder, in the variable of that name.
	Secrets []string `json:"secrets,omitempty"`
	// Reuse lets jobs of one queue with the same key follow each other in one scrubbed sandbox.
	Reuse string `json:"reuse,omitempty"`

	KeepWorkspace bool `json:"keep_workspace,omitempty"`
	// From names the finished job whose kept workspace this one starts from. A file that is sent again keeps its mode,
	// and its time too if the content is the same. Otherwise it becomes the newest, and other hard links keep the old content.
	// Links on the way to a sent or removed path are followed, and the job is rejected if one leads out of the workspace.
	From   string   `json:"from,omitempty"`
	Remove []string `json:"remove,omitempty"`
	// Caches replaces the language's package caches; empty but not nil means none.
	Caches []string `json:"caches,omitzero"`

	StartWithinS float64           `json:"start_within_s,omitempty"`
	MaxAttempts  int               `json:"max_attempts,omitempty"`
	Labels       map[string]string `json:"labels,omitempty"`
}

// Kind says which limits a step runs under.
type Kind string

// The kinds of step.
const (
	KindBuild Kind = "build"
	KindRun   Kind = "run"
)

// Step is one of several commands that share a workspace.
type Step struct {
	Command Command           `json:"command"`
	Name    string            `json:"name,omitempty"`
	Kind    Kind              `json:"kind,omitempty"`
	Stdin   string            `json:"stdin,omitempty"`
	Env     map[string]string `json:"env,omitempty"`
	Limits  Limits            `json:"limits,omitzero"`
	// Network replaces the job's for this step.
	Network           *Network `json:"network,omitempty"`
	ContinueOnFailure bool     `json:"continue_on_failure,omitempty"`
}

// File is an input file. Set Content for text or Base64 for any bytes.
type File struct {
	// Path is relative to /workspace.
	Path       string `json:"path"`
	Content    string `json:"content,omitempty"`
	Base64     []byte `json:"base64,omitempty"`
	Executable bool   `json:"executable,omitempty"`
}

// Limits bound one step. A zero field takes its default.
type Limits struct {
	TimeoutS float64 `json:"timeout_s,omitempty"`
	MemoryMB int     `json:"memory_mb,omitempty"`
	CPUs     float64 `json:"cpus,omitempty"`
	Pids     int     `json:"pids,omitempty"`
	DiskMB   int     `json:"disk_mb,omitempty"`
	// OutputBytes applies to stdout and to stderr, each.
	OutputBytes int `json:"output_bytes,omitempty"`
	// CPUS is the CPU time, in seconds, of all the step's processes together. By default it has no limit.
	CPUS float64 `json:"cpu_s,omitempty"`
}

// Network lists the hosts that a job may reach.
type Network struct {
	Allow []string `json:"allow"`
}
