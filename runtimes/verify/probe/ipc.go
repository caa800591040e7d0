package probe

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// systemV is one kind of System V object.
type systemV struct {
	name             string
	getCall, ctlCall uintptr
}

func systemVKinds() []systemV {
	return []systemV{
		{"shared memory", unix.SYS_SHMGET, unix.SYS_SHMCTL},
		{"a semaphore", unix.SYS_SEMGET, unix.SYS_SEMCTL},
		{"a System V queue", unix.SYS_MSGGET, unix.SYS_MSGCTL},
	}
}

func (k systemV) get(key int, flags uintptr) (uintptr, error) {
	second, third := uintptr(1), flags
	if k.getCall == unix.SYS_MSGGET { // It alone takes no size.
		second, third = flags, 0
	}
	id, _, errno := unix.Syscall(k.getCall, uintptr(key), second, third)
	return id, errorOf(errno)
}

// remove suits all three calls, although semctl's command comes third, because IPC_RMID is 0.
func (k systemV) remove(id uintptr) { _, _, _ = unix.Syscall(k.ctlCall, id, unix.IPC_RMID, 0) }

// queueSize is the kernel's mq_attr.
type queueSize struct {
	_, messages, bytes int
	_                  [5]int
}

// openQueue leaves a POSIX queue open until the process ends. With no size, a new one gets the default.
func openQueue(name string, flags uintptr, size *queueSize) error {
	text := append([]byte(name), 0)
	_, _, errno := unix.Syscall6(unix.SYS_MQ_OPEN, uintptr(unsafe.Pointer(&text[0])), flags, 0o600, uintptr(unsafe.Pointer(size)), 0, 0)
	return errorOf(errno)
}

func removeQueue(name string) {
	text := append([]byte(name), 0)
	_, _, _ = unix.Syscall(unix.SYS_MQ_UNLINK, uintptr(unsafe.Pointer(&text[0])), 0, 0)
}
