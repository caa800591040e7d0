package layer

import (
	"archive/tar"
	"errors"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// readAttributes gives a file's as records. The buffer must have 64 KiB, the most that Linux allows for a list of names.
func readAttributes(file *os.File, buffer []byte) (map[string]string, error) {
	length, err := unix.Flistxattr(int(file.Fd()), buffer)
	// A program can give a file more names than can be listed.
	if errors.Is(err, unix.ENOTSUP) || errors.Is(err, unix.E2BIG) {
		return nil, nil
	}
	if err != nil {
		return nil, &fs.PathError{Op: "list the attributes of", Path: file.Name(), Err: err}
	}
	records := map[string]string{}
	for full := range strings.SplitSeq(string(buffer[:length]), "\x00") {
		name, isUsers := strings.CutPrefix(full, userPrefix)
		if !isUsers {
			continue
		}
		length, err := unix.Fgetxattr(int(file.Fd()), full, buffer[:attributeRoom])
		if err == nil {
			records[recordKey(name)] = string(buffer[:length])
		} else if !errors.Is(err, unix.ERANGE) {
			return nil, &fs.PathError{Op: "read an attribute of", Path: file.Name(), Err: err}
		}
	}
	return records, nil
}

// writeAttributes takes a header that a reader has checked. It leaves them out where the file system has none, as tmpfs before Linux 6.6.
func writeAttributes(top int, header *tar.Header) error {
	if len(header.PAXRecords) == 0 {
		return nil
	}
	file, err := open(top, header.Name)
	if err != nil {
		return err
	}
	defer file.Close()
	for key, value := range header.PAXRecords {
		name, _ := attributeName(key)
		if err := unix.Fsetxattr(int(file.Fd()), userPrefix+name, []byte(value), 0); err != nil && !errors.Is(err, unix.ENOTSUP) {
			return err
		}
	}
	return nil
}
