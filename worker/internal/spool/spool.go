// Package spool holds bytes on their way between a sandbox and the object store.
package spool

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
)

const memoryBytes = 1 << 20

// ErrWrite reports a temporary folder that is full or cannot be written.
var ErrWrite = errors.New("the worker cannot write to its temporary folder")

// Spool keeps a few bytes in memory, and more in a file with no name. The zero value is empty.
type Spool struct {
	memory []byte
	file   *os.File
	size   int64
}

func (s *Spool) Write(data []byte) (int, error) {
	if s.file == nil && len(s.memory)+len(data) <= memoryBytes {
		s.memory = append(s.memory, data...)
	} else if err := s.writeFile(data); err != nil {
		return 0, fmt.Errorf("%w: %w", ErrWrite, err)
	}
	s.size += int64(len(data))
	return len(data), nil
}

func (s *Spool) writeFile(data []byte) (err error) {
	if s.file == nil {
		if s.file, err = Unnamed(""); err != nil {
			return err
		}
		data, s.memory = append(s.memory, data...), nil
	}
	_, err = s.file.Write(data)
	return err
}

// Unnamed makes a file in dir, or else in the temporary folder, that goes when it is closed or the process ends.
func Unnamed(dir string) (*os.File, error) {
	file, err := os.CreateTemp(dir, "sandpit-spool-")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// Size is how much has been written.
func (s *Spool) Size() int64 { return s.size }

// Section gives what has been written so far, from an offset on. It stays valid until Close.
func (s *Spool) Section(from int64) *io.SectionReader {
	if s.file != nil {
		return io.NewSectionReader(s.file, from, s.size-from)
	}
	return io.NewSectionReader(bytes.NewReader(s.memory), from, s.size-from)
}

// Close empties the spool, which can then be used again.
func (s *Spool) Close() {
	if s.file != nil {
		_ = s.file.Close()
	}
	*s = Spool{}
}
