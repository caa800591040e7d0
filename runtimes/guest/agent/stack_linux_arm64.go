package agent

import "errors"

// remapIn is not called here: stacks keep the size that gVisor gives them.
func remapIn(int, uint64, uint64, uint64, uint64, uint64) (uint64, error) {
	return 0, errors.ErrUnsupported
}
