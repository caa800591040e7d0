//go:build linux

// Package spawner makes cells, as the first process of a container that may mount and make namespaces.
// It is trusted: it reads nothing that a cell writes, apart from passing on a dead guest's last words unparsed,
// and skipping a thread's name to find its state. Of a layer it reads only the few files of /etc that it completes.
// It passes a checkpoint on unparsed, and reads back only its own note in it.
// Package cell describes the protocol.
//
// # Privileges
//
// SYS_ADMIN, SYS_CHROOT and NET_ADMIN, with no AppArmor profile, make namespaces, mounts, cgroups and loopback. SETUID, SETGID,
// SETPCAP and DAC_OVERRIDE map a cell's users and drop its privileges. KILL, SYS_PTRACE and SYS_NICE end cells, fork into them
// and raise the guest's priority. runsc needs the capabilities over files and no seccomp profile, and confines itself.
//
// Cells with layers, a disk or a user, and live ones on gVisor, have spawners of their own. Those also hold the host's unpacked layers,
// and CHOWN, FOWNER, FSETID, SETFCAP and mount_setattr, as an overlay copies files with its mounter's rights. Disks add MKNOD,
// the loop devices and a writable sysfs. no-new-privileges could not be lifted for sudo, so on Linux such a spawner lacks it,
// and sets it on each cell whose root is read-only. A cell keeps none of these privileges, and is under Docker's AppArmor profile.
//
// # Layers
//
// A deployment's spawners on one host share one volume, which only root can enter, and in which each queue has its own copies.
// The least recently used go, but never one in use: past the budget, past 8,192 layers, or when the disk has under 2 GB free.
// A reboot empties it. A worker that stops removes it if no spawner has it mounted, and janitors leave it.
//
// A confined process unpacks each layer, and reads each cell's changes. It is nobody on the host, sees only those folders,
// and has no network, 1 GB of memory and only the system calls for files. A layer may have 64 GB and 2 million entries, and must
// leave the host 1 GB. The spawner runs nothing from a layer and follows none of its links, as true folders cover them
// wherever something is mounted.
//
// On Linux a cell's users are a block of 65,536 host ids above 2³¹ that no other cell has. On gVisor, users exist only in its
// kernel, and files carry their ids on mounts that no other sandbox has, where the host ignores the setuid bit.
//
// # Checkpoints
//
// Only gVisor's kernel parses a checkpoint, in a new cell and under its filter, so one from a kernel that was taken over gains only
// what that kernel had. runsc pause, checkpoint and resume run with the spawner's privileges, each in a PID namespace and with 1 GB
// of memory. The memory goes to the host's disk, outside the cell's quota, and only if that leaves the host 1 GB.
// It is restored only with the same guest, image, layers, caches, mounts, runsc, flags and processor features.
//
// # Starved time
//
// The spawner works out what a step would have taken on an idle host, and the rest of its wall time is starved.
// CPU time counts in full, at the pace that the step's quota and its runnable threads allow. So throttling, many threads,
// a low priority and a narrow affinity win no time. Sleeping and waiting count in full too, even if a busy host makes the wait longer.
// Only being ready to run with no CPU does not count, and on Linux a wait for a starved guest to take output.
//
// Threads are sampled at random moments, a hundredth of the timeout apart and within 10 to 50 ms. A step that ends within
// a twentieth of its timeout, or 50 ms if that is less, reports 0. A throttled one can report tens of milliseconds on an idle host.
// gVisor's timers run on while a step is starved, so its own CPU time is left out in proportion, up to a tenth of the starved time.
// A program that mostly makes system calls can gain that much, and sleeps under about 0.1 s can pass for starved time there.
// The worker holds the clock. While it is frozen, a step runs on up to the bound, on gVisor past its cpu_s too, and is judged afterwards.
package spawner
