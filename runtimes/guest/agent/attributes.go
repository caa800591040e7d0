//go:build linux

package agent

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandpit-run/sandpit/runtimes"
	"github.com/sandpit-run/sandpit/runtimes/guest/wire"
)

// attributeBytes is the most that Linux allows for a value, and for a file's list of names.
const attributeBytes = 64 << 10

// inUserNamespace keeps requests away from access control lists and capabilities.
func inUserNamespace(prefix []byte) string {
	return "user." + strings.TrimPrefix(string(prefix), "user.")
}

func attributeNames(path, prefix string) (names []string, err error) {
	list := make([]byte, attributeBytes)
	n, err := unix.Listxattr(path, list)
	if errors.Is(err, unix.ENOTSUP) {
		return nil, nil
	}
	if err != nil {
		return nil, &fs.PathError{Op: "list the attributes of", Path: path, Err: err}
	}
	for name := range strings.SplitSeq(string(list[:n]), "\x00") {
		if rest, found := strings.CutPrefix(name, prefix); found {
			names = append(names, rest)
		}
	}
	return names, nil
}

func readAttributes(path, prefix string) (attributes []wire.Attribute, err error) {
	names, err := attributeNames(path, prefix)
	if len(names) == 0 {
		return nil, err
	}
	value := make([]byte, attributeBytes)
	for _, name := range names {
		n, err := unix.Getxattr(path, prefix+name, value)
		if errors.Is(err, unix.ENODATA) {
			continue
		}
		if err != nil {
			return nil, &fs.PathError{Op: "read an attribute of", Path: path, Err: err}
		}
		if attributes = append(attributes, wire.Attribute{Name: []byte(name), Value: bytes.Clone(value[:n])}); !wire.AttributesFit(attributes) {
			problem := fmt.Sprintf("%s has more than %d attributes, or more than %d bytes in them", path, wire.MaxAttributes, wire.MaxAttributesBytes)
			return nil, &runtimes.RefusedError{Problem: problem, Kind: runtimes.ErrTooLarge}
		}
	}
	return attributes, nil
}

// writeAttributes removes the old ones last, so that a refusal loses none.
func writeAttributes(path, prefix string, attributes []wire.Attribute) error {
	old, err := attributeNames(path, prefix)
	if err != nil {
		return err
	}
	for _, attribute := range attributes {
		old = slices.DeleteFunc(old, func(name string) bool { return name == string(attribute.Name) })
		if err := unix.Setxattr(path, prefix+string(attribute.Name), attribute.Value, 0); errors.Is(err, unix.ENOTSUP) {
			return fmt.Errorf("the file system of %s keeps no extended attributes, as on gVisor: %w", path, err)
		} else if err != nil {
			return &fs.PathError{Op: "set an attribute of", Path: path, Err: err}
		}
	}
	for _, name := range old {
		if err := unix.Removexattr(path, prefix+name); err != nil && !errors.Is(err, unix.ENODATA) {
			return &fs.PathError{Op: "remove an attribute of", Path: path, Err: err}
		}
	}
	return nil
}
