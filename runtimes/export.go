package runtimes

// ExportError reports a workspace that Export cannot write for another reason than its size.
// It counts as ErrTooLarge, since that too is the program's doing and leaves the sandbox usable.
type ExportError struct{ Problem string }

func (e *ExportError) Error() string { return e.Problem }

func (e *ExportError) Unwrap() error { return ErrTooLarge }
