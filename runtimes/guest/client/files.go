package client

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"time"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

func checkPaths(paths ...string) error {
	for _, path := range paths {
		if path == "" || len(path) > wire.MaxPathBytes || strings.Contains(path, "\x00") {
			return refuse("a path must have 1 to %d bytes and no NUL, unlike %.100q", wire.MaxPathBytes, path)
		}
	}
	return nil
}

// ReadFile is part of runtimes.Files.
func (c *Client) ReadFile(ctx context.Context, path string, to io.Writer, maxBytes int64) error {
	if err := checkPaths(path); err != nil {
		return err
	}
	return c.request(ctx, c.transfers, c.patience, func(call *call) error {
		if err := call.send(wire.Message(wire.KindReadFile, wire.FileRequest{Path: []byte(path), MaxBytes: maxBytes})); err != nil {
			return err
		}
		for left := max(0, maxBytes); ; {
			frame, err := call.next()
			if err != nil {
				return err
			}
			if left -= int64(len(frame.Payload)); frame.Kind != wire.KindBody || left < 0 {
				return c.fail(frame.Unexpected())
			}
			if len(frame.Payload) == 0 {
				break
			}
			if _, err := to.Write(frame.Payload); err != nil {
				return err
			}
		}
		frame, err := call.next()
		if err != nil {
			return err
		}
		return call.conclude(frame)
	})
}

// WriteFile is part of runtimes.Files.
func (c *Client) WriteFile(ctx context.Context, path string, mode fs.FileMode, content io.Reader) error {
	if err := checkPaths(path); err != nil {
		return err
	}
	return c.request(ctx, c.transfers, c.patience, func(call *call) error {
		return call.upload(wire.Message(wire.KindWriteFile, wire.FileRequest{Path: []byte(path), Mode: mode}), content)
	})
}

// Stat is part of runtimes.Files.
func (c *Client) Stat(ctx context.Context, path string) (runtimes.FileInfo, error) {
	if err := checkPaths(path); err != nil {
		return runtimes.FileInfo{}, err
	}
	reply, err := c.ask(ctx, wire.KindStat, wire.FileRequest{Path: []byte(path)})
	if err != nil {
		return runtimes.FileInfo{}, err
	}
	entry := reply.Entry
	if entry == nil || (!isName(entry.Name) && string(entry.Name) != "/") || entry.Size < 0 || len(entry.Target) > wire.MaxPathBytes {
		return runtimes.FileInfo{}, c.fail(fmt.Errorf("%w: an impossible file", wire.ErrProtocol))
	}
	return fileInfo(*entry), nil
}

// List is part of runtimes.Files.
func (c *Client) List(ctx context.Context, path string) ([]runtimes.FileInfo, error) {
	if err := checkPaths(path); err != nil {
		return nil, err
	}
	var listed []runtimes.FileInfo
	err := c.request(ctx, c.transfers, longPatience*c.patience, func(call *call) error {
		if err := call.send(wire.Message(wire.KindList, wire.FileRequest{Path: []byte(path)})); err != nil {
			return err
		}
		for previous := ""; ; {
			frame, err := call.next()
			if err != nil {
				return err
			}
			if frame.Kind != wire.KindEntries {
				return call.conclude(frame)
			}
			var entries []wire.Entry
			if frame.Decode(&entries) != nil || len(entries) == 0 || len(listed)+len(entries) > wire.MaxEntries {
				return c.fail(frame.Unexpected())
			}
			for _, entry := range entries {
				if !isName(entry.Name) || string(entry.Name) <= previous || entry.Size < 0 || len(entry.Target) > 0 {
					return c.fail(fmt.Errorf("%w: an impossible entry, %.200q", wire.ErrProtocol, entry.Name))
				}
				listed, previous = append(listed, fileInfo(entry)), string(entry.Name)
			}
		}
	})
	if err != nil {
		return nil, err
	}
	return listed, nil
}

// isName is true of one element of a path, which a caller can safely join to a folder of its own.
func isName(raw []byte) bool {
	name := string(raw)
	return name != "" && name != "." && name != ".." && len(name) <= wire.MaxNameBytes && !strings.ContainsAny(name, "/\x00")
}

func fileInfo(entry wire.Entry) runtimes.FileInfo {
	return runtimes.FileInfo{
		Name: string(entry.Name), Size: entry.Size, Mode: entry.Mode, Modified: time.UnixMilli(entry.Modified), Target: string(entry.Target),
	}
}

// MakeFolder is part of runtimes.Files.
func (c *Client) MakeFolder(ctx context.Context, path string) error {
	return c.change(ctx, wire.KindMakeFolder, path, path)
}

// Move is part of runtimes.Files.
func (c *Client) Move(ctx context.Context, from, to string) error {
	return c.change(ctx, wire.KindMove, from, to)
}

// Remove is part of runtimes.Files.
func (c *Client) Remove(ctx context.Context, path string) error {
	return c.change(ctx, wire.KindRemove, path, path)
}

func (c *Client) change(ctx context.Context, kind wire.Kind, path, to string) error {
	if err := checkPaths(path, to); err != nil {
		return err
	}
	_, err := c.ask(ctx, kind, wire.FileRequest{Path: []byte(path), To: []byte(to)})
	return err
}
