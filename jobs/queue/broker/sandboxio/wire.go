// Package sandboxio is the client of a live sandbox's files, processes and ports, and what it shares with their server.
//
// They speak HTTP/1.1, one request to a connection. Routes for files take path and user in the query.
//
//	GET    /files                      a file's bytes, or a folder's Listing; with type=file a folder is refused; with archive=tar, a tree
//	PUT    /files                      the body becomes the file, with mode in octal if given; with archive=tar, a tree. Gives a FileInfo
//	DELETE /files                      removes the path and all below it
//	GET    /files/stat                 a FileInfo; with follow=true, of what a link leads to
//	GET    /files/list                 a Listing, depth levels deep
//	POST   /files/mkdir                a FileInfo
//	POST   /files/move                 to the path in to. Gives a FileInfo
//	GET    /files/watch                Frames: watching, then events; with recursive=true, of the whole tree
//	POST   /files/watchers             the same, for a caller that polls. Gives a Polled
//	GET    /files/watchers/{watcher}   a Polled, with the events since the last; DELETE ends the watcher
//	GET    /files/attributes           an object of the extended attributes that start with prefix; PUT replaces them
//	POST   /processes                  a jobs.Process gives a ProcessState; with attach=true, Frames as for output
//	GET    /processes                  a ProcessList; with contexts=true, also of those
//	GET    /processes/{process}        a ProcessState; DELETE kills it and all that it started
//	GET    /processes/{process}/output Frames: process, output from the offset in from (or from=now), and exit
//	POST   /processes/{process}/input  the body goes to its stdin or terminal; close=true then ends that
//	POST   /processes/{process}/resize a jobs.Terminal
//	POST   /processes/{process}/signal a SignalRequest
//	GET    /tunnels/{port}             with Upgrade: tcp, 101 and then the bytes of a connection to that port
//	GET    /samples                    a SampleList
//
// A refusal is an Error with its kind's status. A body that cannot be finished is cut, without its last chunk.
package sandboxio

import (
	"errors"
	"io/fs"
	"net/http"
	"os"
	"strconv"
	"time"

	"github.com/sandpit-run/sandpit/jobs"
)

// The limits that both sides know.
const (
	// MaxEntries is the most files in one listing.
	MaxEntries = 50_000
	// MaxReplyBytes bounds a reply in JSON, and MaxFrameBytes one line of a stream.
	MaxReplyBytes = 16 << 20
	MaxFrameBytes = 2 << 20
)

// ContextTag starts the tag of a context's interpreter. No other process can be given such a tag.
const ContextTag = "context/"

// Selector names a process: by its id, or as pid:N or tag:NAME. Of several that fit, it names the newest.
type Selector string

// ByID selects by ProcessState.ID.
func ByID(id uint32) Selector { return Selector(strconv.FormatUint(uint64(id), 10)) }

// ByPID selects by the number that programs in the sandbox see.
func ByPID(pid int) Selector { return Selector("pid:" + strconv.Itoa(pid)) }

// ByTag selects by tag.
func ByTag(tag string) Selector { return Selector("tag:" + tag) }

// Frame is one line of a stream, and has one field set.
type Frame struct {
	Process  *jobs.ProcessState  `json:"process,omitempty"`
	Output   *jobs.ProcessOutput `json:"output,omitempty"`
	Exit     *jobs.ProcessExit   `json:"exit,omitempty"`
	Watching *jobs.FileInfo      `json:"watching,omitempty"`
	Event    *jobs.FileEvent     `json:"event,omitempty"`
	Failure  *Error              `json:"failure,omitempty"`
}

// Listing is in name order, with each folder's content right after it.
type Listing struct {
	Entries []jobs.FileInfo `json:"entries"`
}

// Polled is a watcher that the sandbox's holder keeps, with its events since the last poll.
type Polled struct {
	ID     string           `json:"id"`
	Folder jobs.FileInfo    `json:"folder"`
	Events []jobs.FileEvent `json:"events"`
}

// ProcessList has the oldest first, and includes some that have ended lately.
type ProcessList struct {
	Processes []jobs.ProcessState `json:"processes"`
}

// SignalRequest names a signal, as in SIGINT.
type SignalRequest struct {
	Signal string `json:"signal"`
}

// Sample is what a sandbox took at one time. CPUMS is all that it had used until then.
type Sample struct {
	At       time.Time `json:"at"`
	CPUMS    float64   `json:"cpu_ms"`
	MemoryMB float64   `json:"memory_mb"`
	DiskMB   float64   `json:"disk_mb"`
}

// SampleList has the oldest first.
type SampleList struct {
	Samples []Sample `json:"samples"`
}

// Kind sorts refusals.
type Kind string

// The kinds. Each but the last matches an error with errors.Is, as the table below says.
const (
	KindNotFound     Kind = "not_found"
	KindExists       Kind = "exists"
	KindPermission   Kind = "permission_denied"
	KindTooLarge     Kind = "too_large"
	KindInvalid      Kind = "invalid_request"
	KindUnknownUser  Kind = "unknown_user"
	KindTooMany      Kind = "too_many"
	KindPortClosed   Kind = "port_closed"
	KindProcessEnded Kind = "process_ended"
	KindUnavailable  Kind = "unavailable"
)

// These are the errors for the kinds that the standard library has none for.
var (
	ErrTooLarge    = errors.New("too large, or the disk is full")
	ErrUnknownUser = errors.New("no such user")
	ErrTooMany     = errors.New("too many at once")
	ErrPortClosed  = errors.New("nothing listens on the port")
)

var kinds = map[Kind]struct {
	is     error
	status int
}{
	KindNotFound:     {fs.ErrNotExist, http.StatusNotFound},
	KindExists:       {fs.ErrExist, http.StatusConflict},
	KindPermission:   {fs.ErrPermission, http.StatusForbidden},
	KindTooLarge:     {ErrTooLarge, http.StatusRequestEntityTooLarge},
	KindInvalid:      {fs.ErrInvalid, http.StatusBadRequest},
	KindUnknownUser:  {ErrUnknownUser, http.StatusBadRequest},
	KindTooMany:      {ErrTooMany, http.StatusTooManyRequests},
	KindPortClosed:   {ErrPortClosed, http.StatusBadGateway},
	KindProcessEnded: {os.ErrProcessDone, http.StatusConflict},
	KindUnavailable:  {nil, http.StatusServiceUnavailable},
}

// Error is a refusal. Its message may hold text from the sandbox.
type Error struct {
	Kind    Kind   `json:"error"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return e.Message }

func (e *Error) Unwrap() error { return kinds[e.Kind].is }

// Status is the HTTP status for its kind.
func (e *Error) Status() int {
	if kind, ok := kinds[e.Kind]; ok {
		return kind.status
	}
	return http.StatusServiceUnavailable
}
