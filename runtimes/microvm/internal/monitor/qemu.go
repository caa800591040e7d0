package monitor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"regexp"
	"strconv"
	"strings"

	"github.com/sandpit-run/sandpit/runtimes/microvm/internal/jail"
)

// TranslationCacheMB is the memory in which an emulator keeps translated code. A boot alone would fill 70 MB,
// mostly with code that never runs again. A full cache is emptied, so it must hold what a job runs.
const TranslationCacheMB = 48

// emulationBootArgs skip what costs an emulator most, and what only defends real processors.
// Without random addresses, a program that starts again finds more of its code translated.
const emulationBootArgs = "mitigations=off norandmaps lsm=yama init_on_alloc=0 no_timer_check tsc=reliable nowatchdog" +
	" slub_max_order=0 trace_buf_size=4k dhash_entries=16384 ihash_entries=8192 initcall_blacklist=" +
	"cubictcp_register,crypto_kdf108_init,trace_eval_init,tracer_init_tracefs,init_kprobe_trace,slab_sysfs_init," +
	"ftrace_check_for_weak_functions,btf_module_init,bpf_rstat_kfunc_init"

// QEMU is QEMU's microvm machine. The stream is a virtio serial port.
type QEMU struct {
	Program string
	// Emulate runs the machine in software instead of with KVM.
	Emulate bool
}

// Drivers is part of Monitor.
func (QEMU) Drivers() []string { return driversWith("virtio_console") }

// Launch is part of Monitor.
func (q QEMU) Launch(_ context.Context, machine Machine) (*jail.Process, net.Conn, error) {
	argv, err := q.argv(machine)
	if err != nil {
		return nil, nil, err
	}
	root := &jail.Root{Dir: machine.FilesDir(), UID: machine.UID}
	if !q.Emulate {
		root.Devices = []string{KVMDevice}
	}
	return jail.StartWithStream(jail.Command{Argv: argv, Cgroup: machine.Cgroup, Root: root})
}

func (q QEMU) argv(machine Machine) ([]string, error) {
	accelerator, cpu, bootArgs := "kvm", "host", commonBootArgs+" reboot=t"
	if q.Emulate {
		khz, err := clockKHz()
		if err != nil {
			return nil, err
		}
		accelerator, cpu = fmt.Sprint("tcg,tb-size=", TranslationCacheMB), "Nehalem-v1,+rdrand"
		bootArgs += fmt.Sprint(" ", emulationBootArgs, " tsc_early_khz=", khz)
	}
	argv := []string{
		q.Program, "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-machine", "microvm,acpi=on,rtc=on,pic=off,pit=off,dump-guest-core=off,mem-merge=off",
		"-accel", accelerator, "-cpu", cpu, "-smp", strconv.Itoa(machine.VCPUs), "-m", strconv.Itoa(machine.MemoryMB),
		"-kernel", "/" + KernelFile, "-initrd", "/" + InitramfsFile, "-append", bootArgs,
		"-serial", "stdio",
		"-global", "virtio-mmio.force-legacy=false",
		"-chardev", "socket,id=stream,fd=3",
		"-device", "virtio-serial-device,max_ports=2",
		"-device", "virtserialport,chardev=stream,nr=1",
	}
	for i, name := range machine.Disks {
		argv = append(argv,
			"-drive", fmt.Sprintf("id=disk%d,file=/%s,format=raw,if=none,readonly=on,file.locking=off", i, name),
			"-device", fmt.Sprintf("virtio-blk-device,drive=disk%d", i))
	}
	return argv, nil
}

var bogoMIPS = regexp.MustCompile(`(?m)^bogomips\s*: ([0-9.]+)$`)

// clockKHz is the rate of the host's time-stamp counter, which an emulated machine reads too. Left to
// measure it on a busy host, the machine's kernel hangs. Linux shows twice the rate as BogoMIPS.
func clockKHz() (int, error) {
	processors, err := os.ReadFile("/proc/cpuinfo")
	if err != nil {
		return 0, err
	}
	match := bogoMIPS.FindStringSubmatch(strings.ToLower(string(processors)))
	if match == nil {
		return 0, errors.New("/proc/cpuinfo does not give the processor's clock rate, which emulation needs")
	}
	twiceMHz, err := strconv.ParseFloat(match[1], 64)
	return int(twiceMHz * 1000 / 2), err
}
