// Package docker runs sandboxes as cells in a Docker container, or as containers of their own, on the host's kernel
// or on gVisor. It is the only place that talks to the Docker daemon.
//
// A worker keeps one spawner's container for each runtime, image and set of caches and mounts in use. A cell gets its limits when
// a job takes it, so one pool serves every size; on gVisor, one for each disk size and class of input size. Between steps it is resized
// in place. The workspace moves as a tar stream instead in a container, and when a gVisor cell needs more disk.
// Spare cells start, and used ones end, at a tenth of a job's CPU weight.
//
// The guest, /etc/hosts and, where the image lacks the user, /etc/passwd and /etc/group are mounted from a volume, so any image works
// unmodified. Its VOLUME folders are read-only. A profile's image with one below /tmp or /workspace gets containers in place of cells.
//
// # gVisor
//
// Its CPU time comes in ticks of 10 ms and includes waiting for a CPU, so it is capped at what the quota allowed while the step was not
// starved. A step with a CPU limit is measured from outside instead, which includes gVisor's own work and the guest's.
// Memory is only sampled, so a peak briefer than 5 ms is missed. A refused fork is not recorded, so the limit on processes is blamed only
// if the guest saw it reached. A program that outruns the guest takes the sandbox with it, and the verdict then comes from the cgroup.
// A container under cgroup v2 leaves none, so there it is out of memory only if the guest had seen over half of the limit in use.
// After a step with a larger disk, a program that passes its own is killed, and gets no ENOSPC.
package docker
