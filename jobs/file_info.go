package jobs

import "time"

// FileInfo describes a file, folder or link in a live sandbox.
type FileInfo struct {
	Name string `json:"name"`
	// Path is absolute.
	Path string `json:"path"`
	Type string `json:"type"`
	Size int64  `json:"size"`
	// Mode holds the bits that chmod sets, such as 0o644.
	Mode       uint32    `json:"mode"`
	Owner      string    `json:"owner"`
	Group      string    `json:"group"`
	ModifiedAt time.Time `json:"modified_at"`
	// Target is what a link names.
	Target string `json:"target,omitempty"`
}

// Values of FileInfo.Type.
const (
	TypeFile   = "file"
	TypeFolder = "folder"
	TypeLink   = "link"
	TypeOther  = "other"
)

// FileEvent is one change below a watched folder.
type FileEvent struct {
	// Name is relative to that folder.
	Name string `json:"name"`
	// Op is create, write, remove, rename or chmod.
	Op string `json:"op"`
}
