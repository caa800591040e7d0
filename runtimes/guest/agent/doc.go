//go:build linux

// Package agent is the guest's end of a sandbox's connection: the first process of a sandbox, which
// lays out files, runs commands, watches their limits and cleans up after them. Package guest describes the protocol.
//
// # Limits of a step
//
// Files in memory are charged to the same cgroup as programs, so the kernel caps only the sum of memory and disk. The guest holds each
// to its own limit by looking every 5 to 50 ms, and once more at the end. A peak between two looks is estimated, and can be
// a few percent low. Sockets, pipes and other kernel memory count only against the kernel's cap. On Linux /workspace and /tmp each
// hold 256 entries for each megabyte, plus 8,192. gVisor has no such cap, so files without end run it out of memory.
// While a step is starved, the looks and the time for what it leaves running stretch with it, up to twentyfold.
//
// A step's first process does not lead its process group, so that setpgrp and setsid both work. A shell that runs a script, or a command
// with $$ in it, does lead, so that kill -- -$$ works. So does any program that may have only one process.
//
// # Limits of a live sandbox
//
// Above the memory limit the tree that holds the most is killed, and then the next. If most of the memory is files in /dev/shm,
// the latest command that is using CPU is killed instead, and the rest may pass the limit by a quarter, so that a command can clear up.
// In a container or a microVM, /workspace and /tmp can each hold the whole disk limit. Once their sum passes it, the latest command
// that is using CPU is killed at each growth. If programs get past the limit on processes, the tree with the most threads is killed.
// On Linux, while no job runs and all programs sleep, looks move up to 10 s apart, and one that wakes can pass its limit for that long.
//
// # Interpreters started ahead
//
// A warm sandbox has already started the profile's real command, as the job's user and under its limits. A hook holds it just before it
// reads the script, and then removes itself, so arguments, modules, tracebacks and exit are those of a plain start. Only /proc can tell.
// The command starts plainly if it is another, or not the first; if the job changes a variable, or adds one that is read at start-up;
// if the workspace has something that the start would have read; or, in a cell, if it may have under 32 processes.
//
// Python is forked from a server that has finished starting, and that never sees a job's data. Its children share the hash seed
// and the layout of the address space, but not the seeds of random and numpy.random. Fresh cells share one for each queue and set of
// preloaded modules, outside them, so their os.getppid() is 0. A reused sandbox's own takes one of its processes and some of its memory.
package agent
