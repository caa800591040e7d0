//go:build ignore

// Command layered-cache is the go image's GOCACHEPROG. The go command cannot use a read-only build
// cache, so this lays a writable folder over the image's, which holds the standard library.
//
// Usage: layered-cache READ-ONLY-DIR WRITABLE-DIR
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"time"
)

type request struct {
	ID       int64
	Command  string
	ActionID []byte
	OutputID []byte
	BodySize int64
}

type response struct {
	ID            int64
	Err           string     `json:",omitempty"`
	KnownCommands []string   `json:",omitempty"`
	Miss          bool       `json:",omitempty"`
	OutputID      []byte     `json:",omitempty"`
	Size          int64      `json:",omitempty"`
	Time          *time.Time `json:",omitempty"`
	DiskPath      string     `json:",omitempty"`
}

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: layered-cache READ-ONLY-DIR WRITABLE-DIR")
	}
	if err := serve(os.Args[1], os.Args[2]); err != nil && !errors.Is(err, io.EOF) {
		log.Fatal(err)
	}
}

func serve(lower, upper string) error {
	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	reply := response{KnownCommands: []string{"get", "put", "close"}}
	for {
		if err := out.Encode(reply); err != nil {
			return err
		}
		var req request
		if err := in.Decode(&req); err != nil {
			return err
		}
		var body []byte
		if req.BodySize > 0 {
			if err := in.Decode(&body); err != nil {
				return err
			}
		}
		switch req.Command {
		case "get":
			if reply = get(upper, req); reply.Miss {
				reply = get(lower, req)
			}
		case "put":
			reply = put(upper, req, body)
		default:
			reply = response{}
		}
		reply.ID = req.ID
	}
}

// Both folders have the go command's own layout: an action's file names its output's file.
const entryFormat = "v1 %x %x %d %d\n"

func entryPath(dir string, id []byte, suffix string) string {
	return filepath.Join(dir, fmt.Sprintf("%x/%x%s", id[:1], id, suffix))
}

func get(dir string, req request) response {
	entry, err := os.ReadFile(entryPath(dir, req.ActionID, "-a"))
	if err != nil {
		return response{Miss: true}
	}
	var action, output []byte
	var size, nanoseconds int64
	if _, err := fmt.Sscanf(string(entry), entryFormat, &action, &output, &size, &nanoseconds); err != nil {
		return response{Miss: true}
	}
	path, stored := entryPath(dir, output, "-d"), time.Unix(0, nanoseconds)
	if info, err := os.Stat(path); err != nil || info.Size() != size {
		return response{Miss: true}
	}
	return response{OutputID: output, Size: size, Time: &stored, DiskPath: path}
}

func put(dir string, req request, body []byte) response {
	path := entryPath(dir, req.OutputID, "-d")
	entry := fmt.Appendf(nil, entryFormat, req.ActionID, req.OutputID, len(body), time.Now().UnixNano())
	if err := errors.Join(write(path, body), write(entryPath(dir, req.ActionID, "-a"), entry)); err != nil {
		return response{Err: err.Error()}
	}
	return response{DiskPath: path}
}

// write replaces a file in one step, as other go commands may be reading it.
func write(path string, content []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	partial := fmt.Sprintf("%s.%d", path, os.Getpid())
	if err := os.WriteFile(partial, content, 0o644); err != nil {
		return err
	}
	return os.Rename(partial, path)
}
