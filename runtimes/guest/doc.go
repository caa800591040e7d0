// Package guest describes sandpit-guest, the first process of every sandbox, and what a runtime must
// set up around it. Package client is the worker's end of its protocol, package agent is the guest's
// end, and package wire is what they share.
//
// # Streams
//
// A sandbox has one connection to its worker. yamux divides it into streams, each with a window of its
// own, so a reader that is slow holds up nobody else. Each request gets a new stream, which carries
// frames: a kind, a length and a payload. A body is a run of frames with bytes, ended by an empty one.
//
//	worker                               guest
//	Setup                            →   Reply, once an interpreter that starts ahead is waiting
//	Load, a tar body, a files body   →   Reply
//	Copy, a tar body                 →   Reply
//	Start, perhaps a stdin body      →   Started or Progress..., Output..., Tail..., Reply with the outcome
//	Collect or Export                →   a tar body, Reply
//	Scrub, Clear or SetSize          →   Reply
//	Input or WriteFile, a body       →   Reply, which comes early if it is a refusal
//	CloseInput, Signal, Resize, Kill →   Reply
//	Stop, Pace                       →   Reply
//	ReadFile                         →   a body, Reply
//	List                             →   Entries..., Reply
//	Stat, MakeFolder, Move, Remove   →   Reply
//	Dial                             →   Reply, and then a body each way
//	a body each way                  ←   Proxy, for each connection that a program makes to the proxy
//
// A live sandbox takes these too:
//
//	Launch                           →   Reply, once the command runs
//	Launched                         →   Entries..., Reply
//	Attach                           →   Chunk..., Reply with the outcome
//	SetLimits, SetProxy, Usage       →   Reply
//	Freeze, Adopt                    →   Reply
//	Pack                             →   a tar body, Reply
//	Unpack, a tar body               →   Reply, which comes early if it is a refusal
//	Watch                            →   Started, Entries..., and a Reply only with a refusal
//	Attributes, SetAttributes        →   Reply
//
// Setup comes first. Load, Copy, Collect, Export, Scrub, Clear, SetSize and a job's step run one at a time, and all else runs
// at once, as do Collect and Export in a live sandbox. The worker cancels a request by closing its stream before the reply.
//
// # Commands
//
// The worker numbers its commands, and the guest keeps a table of those that run. A command's tree is
// its first process and all that descend from it, whatever group or session they move to.
//
// A job's step is a Start that gets no Started, and whose tree is killed before the reply. So a short
// step costs one write in each direction. The frames with which yamux opens and closes a stream wait
// for those writes.
//
// In a cell the worker holds a step's clock, as only the spawner can tell how long the step was starved. A step that
// lasts gets a Progress, at which the worker has it watched. The worker sends Stop once it has had its time.
//
// A sandbox that has run only steps belongs to one step at a time: all that it uses is that step's, and
// a limit kills all in it. After any other Start, or a change to a file, it is shared until the next Scrub.
// A monitor then watches its limits for as long as any process lives, and chooses which tree to kill.
//
// A launched command belongs to no stream. Its output goes to a journal in the guest, which each Attach reads at its own
// pace, and which keeps its outcome. So the worker holds nothing of it.
//
// # Checkpoints
//
// A copy of a guest gets a new connection, on which half a segment would be nonsense. So the worker first sends a mark between
// two segments, and then nothing. The guest answers with the same mark, sends nothing more, and waits for one byte.
// That is the state which is saved.
//
// The byte says either to go on, or that a new session begins. In that case the guest drops all streams, and Adopt takes
// the place of Setup. It kills the commands from Start, turns the proxy off, and tells the worker the last command's number.
//
// # Trust
//
// The guest is not trusted. The worker bounds every frame and total, the number of streams, and every wait
// that is not for a program. It checks every path. On any fault it closes the connection, at which the guest exits and the sandbox with it.
package guest
