package tree

import (
	"io"
	"os"
)

// CopySparse fills an empty file, and leaves holes for pages of zeros.
func CopySparse(to *os.File, from io.Reader, size int64) error { return copySparse(to, from, size) }
