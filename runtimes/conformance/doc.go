// Package conformance is the one suite that every isolating runtime must pass. It has only tests:
// they send the jobs in testdata through NATS to a real worker, and check the recorded results.
//
// A case has a name, a job and what to expect. Each key of expect is a field of the result that
// must be equal, or a field with a suffix: _has (contains), _in (one of), _bytes (length),
// _below or _above. Under artifacts, paths map to their text. Under steps, each entry is an expect of its own.
// A case may list jobs to run before it, and say with idle_before_s how long its sandbox waits first.
//
// On docker and gvisor the sandboxes are cells. TestContainers repeats a part with a container for each.
// TestAbilities calls a sandbox directly, for what jobs do not use: processes, terminals, files and dialling in.
// So do TestResize and TestPreloading.
//
// The suite stretches time limits, so that a busy machine passes; -exact holds the cases to their own. Under emulation, the cases of
// processes, exits and environments, and those in other languages than Python and bash, run only with -all-emulated.
package conformance
