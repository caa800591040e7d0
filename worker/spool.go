package worker

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
)

const spoolMemoryBytes = 1 << 20

var errSpool = errors.New("the worker cannot write to its temporary folder")

// spool holds bytes on their way between a sandbox and the object store: a few in memory, more in a
// file with no name. The zero value is empty.
type spool struct {
	memory []byte
	file   *os.File
	size   int64
}

func (s *spool) Write(data []byte) (int, error) {
	if s.file == nil && len(s.memory)+len(data) <= spoolMemoryBytes {
		s.memory = append(s.memory, data...)
	} else if err := s.writeFile(data); err != nil {
		return 0, fmt.Errorf("%w: %w", errSpool, err)
	}
	s.size += int64(len(data))
	return len(data), nil
}

func (s *spool) writeFile(data []byte) (err error) {
	if s.file == nil {
		if s.file, err = os.CreateTemp("", "sandpit-spool-"); err != nil {
			return err
		}
		if err := os.Remove(s.file.Name()); err != nil {
			return err
		}
		data, s.memory = append(s.memory, data...), nil
	}
	_, err = s.file.Write(data)
	return err
}

func (s *spool) section(offset, size int64) io.Reader {
	if s.file != nil {
		return io.NewSectionReader(s.file, offset, size)
	}
	return bytes.NewReader(s.memory[offset : offset+size])
}

func (s *spool) reader() io.Reader { return s.section(0, s.size) }

// discard empties the spool.
func (s *spool) discard() {
	if s.file != nil {
		_ = s.file.Close()
	}
	*s = spool{}
}
