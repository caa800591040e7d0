package agent

import (
	"errors"

	"golang.org/x/sys/unix"
)

// remapIn has a stopped child call mremap, and leaves its code and registers as they were.
func remapIn(pid int, address, size, newSize, flags, newAddress uint64) (uint64, error) {
	var saved unix.PtraceRegs
	if err := unix.PtraceGetRegs(pid, &saved); err != nil {
		return 0, err
	}
	callAndTrap := []byte{0x0f, 0x05, 0xcc}
	at, code := uintptr(saved.Rip), make([]byte, len(callAndTrap))
	if _, err := unix.PtracePeekText(pid, at, code); err != nil {
		return 0, err
	}
	call := saved
	call.Rax, call.Rdi, call.Rsi, call.Rdx, call.R10, call.R8 = unix.SYS_MREMAP, address, size, newSize, flags, newAddress
	_, err := unix.PtracePokeText(pid, at, callAndTrap)
	if err := errors.Join(err, unix.PtraceSetRegs(pid, &call)); err != nil {
		return 0, err
	}
	if err := unix.PtraceCont(pid, 0); err != nil {
		return 0, err
	}
	if err := errors.Join(awaitTrap(pid), unix.PtraceGetRegs(pid, &call)); err != nil {
		return 0, err
	}
	if result := int64(call.Rax); result < 0 {
		return 0, unix.Errno(-result)
	}
	_, err = unix.PtracePokeText(pid, at, code)
	return call.Rax, errors.Join(err, unix.PtraceSetRegs(pid, &saved))
}
