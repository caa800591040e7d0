// Package monitor drives the programs that run a virtual machine: QEMU and Firecracker.
package monitor

import (
	"context"
	"net"
	"path/filepath"

	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/jail"
	"github.com/sandpit-run/sandpit/runtimes/microvm/vminit"
)

// The names of a machine's boot files in its FilesDir.
const (
	KernelFile    = "kernel"
	InitramfsFile = "initramfs"
)

// KVMDevice is what both monitors need for hardware virtualization.
const KVMDevice = "/dev/kvm"

// commonBootArgs end the monitor as soon as init ends, and leave out what a machine without hardware need not probe or test.
// What the kernel does not know becomes init's environment.
const commonBootArgs = "rdinit=" + vminit.Path + " console=ttyS0 loglevel=1 panic=-1 pci=off swiotlb=noforce audit=0" +
	" cryptomgr.notests random.trust_cpu=on transparent_hugepage=madvise rcupdate.rcu_expedited=1 GOMAXPROCS=1"

// Monitor runs machines that have read-only disks, one stream to the host, and no network device.
type Monitor interface {
	// Drivers names the kernel modules that the machine's devices need.
	Drivers() []string
	// Launch starts the machine, and gives the stream on which its init will speak. It leaves no process after an error.
	Launch(ctx context.Context, machine Machine) (*jail.Process, net.Conn, error)
}

// Machine is what to launch.
type Machine struct {
	ID string
	// Dir is for this machine alone. The caller fills its FilesDir, and removes it afterwards.
	Dir string
	// Disks are names in FilesDir.
	Disks           []string
	VCPUs, MemoryMB int
	// UID is the user and the group that the monitor runs as.
	UID    int
	Cgroup jail.Cgroup
}

// FilesDir becomes the monitor's root folder.
func (m Machine) FilesDir() string { return filepath.Join(m.Dir, "files") }

// driversWith adds the stream's driver to those for disks. Ext4 needs crc32c without declaring that.
func driversWith(stream string) []string {
	return []string{"virtio_mmio", "virtio_blk", "crc32c_generic", "ext4", stream}
}
