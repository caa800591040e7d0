package languages

import (
	"bytes"
	"errors"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
)

// ReadSource turns a source file, saved as UTF-8 or as UTF-16 with a byte order mark, into a job's code.
func ReadSource(file []byte) (code string, err error) {
	if bytes.HasPrefix(file, []byte{0xff, 0xfe}) || bytes.HasPrefix(file, []byte{0xfe, 0xff}) {
		if file, err = unicode.UTF16(unicode.LittleEndian, unicode.ExpectBOM).NewDecoder().Bytes(file); err != nil {
			return "", err
		}
	}
	if !utf8.Valid(file) {
		return "", errors.New("the file is neither UTF-8 nor UTF-16 text: save it as UTF-8")
	}
	return strings.TrimPrefix(string(file), "\ufeff"), nil
}

// CleanSource drops a byte order mark and Windows line ends, which shells and #! lines cannot take.
// It is for a job's code alone: data files and stdin are never altered.
func CleanSource(code string) string {
	code = strings.TrimPrefix(code, "\ufeff")
	return strings.ReplaceAll(code, "\r\n", "\n")
}
