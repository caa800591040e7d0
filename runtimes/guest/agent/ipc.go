//go:build linux

package agent

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ipcKind is one kind of System V object. The calls serve under gVisor too, which has no /proc/sysvipc.
type ipcKind struct {
	name string
	call uintptr
	// info is the command that sums the objects up. Its usageFields are all 0 only if there are none.
	info        int
	usageFields []int
	// stat is the command that gives the id of the object at an index.
	stat int
}

var ipcKinds = []ipcKind{
	{name: "shared memory", call: unix.SYS_SHMCTL, info: 14, usageFields: []int{2, 3}, stat: 13},
	{name: "semaphores", call: unix.SYS_SEMCTL, info: 19, usageFields: []int{7}, stat: 18},
	{name: "message queues", call: unix.SYS_MSGCTL, info: 12, usageFields: []int{0}, stat: 11},
}

func (k ipcKind) control(id, command int) (result int, fields [64]int32, err error) {
	var value uintptr
	var errno syscall.Errno
	if k.call == unix.SYS_SEMCTL {
		value, _, errno = unix.Syscall6(k.call, uintptr(id), 0, uintptr(command), uintptr(unsafe.Pointer(&fields)), 0, 0)
	} else {
		value, _, errno = unix.Syscall(k.call, uintptr(id), uintptr(command), uintptr(unsafe.Pointer(&fields)))
	}
	if errno != 0 {
		return 0, fields, errno
	}
	return int(value), fields, nil
}

func (k ipcKind) census() (inUse bool, highestIndex int, err error) {
	highestIndex, fields, err := k.control(0, k.info)
	if errors.Is(err, unix.ENOSYS) {
		return false, 0, nil
	}
	return slices.ContainsFunc(k.usageFields, func(field int) bool { return fields[field] != 0 }), highestIndex, err
}

// removeIPC acts as the objects' creator: anyone else would need CAP_SYS_ADMIN.
func (c *children) removeIPC() error {
	for _, kind := range ipcKinds {
		inUse, highestIndex, err := kind.census()
		if err == nil && inUse {
			if err = c.asProgram(func() error { kind.removeAll(highestIndex); return nil }); err == nil {
				inUse, _, err = kind.census()
			}
		}
		if err != nil {
			return fmt.Errorf("remove System V %s: %w", kind.name, err)
		}
		if inUse {
			return fmt.Errorf("the job left System V %s that cannot be removed", kind.name)
		}
	}
	return nil
}

func (k ipcKind) removeAll(highestIndex int) {
	// gVisor takes an id for an index, and for some kinds does not tell the highest.
	const alwaysTried = 256
	for index := range max(highestIndex+1, alwaysTried) {
		id, _, err := k.control(index, k.stat)
		if err != nil || id == 0 {
			id = index
		}
		_, _, _ = k.control(id, unix.IPC_RMID) // The census afterwards shows what failed.
	}
}
