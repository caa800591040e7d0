package jobs

import "strconv"

// check holds limits to what any sandbox can enforce. Operators set lower ceilings.
func (l Limits) check(field string) error {
	const (
		week     = 7 * 24 * 60 * 60
		tebibyte = 1 << 20
	)
	return firstError(
		checkRange(field+".timeout_s", l.TimeoutS, 0.001, week),
		checkRange(field+".cpu_s", l.CPUS, 0.001, 1024*week),
		checkRange(field+".memory_mb", float64(l.MemoryMB), 8, 4*tebibyte),
		checkRange(field+".cpus", l.CPUs, 0.01, 1024),
		checkRange(field+".pids", float64(l.Pids), 1, 1<<20),
		checkRange(field+".disk_mb", float64(l.DiskMB), 1, 4*tebibyte),
		checkRange(field+".output_bytes", float64(l.OutputBytes), 1, 16<<20),
	)
}

// checkRange lets zero pass, as it stands for the default.
func checkRange(field string, value, least, most float64) error {
	if value == 0 || value >= least && value <= most {
		return nil
	}
	plain := func(number float64) string { return strconv.FormatFloat(number, 'f', -1, 64) }
	return invalid(field, "must be from %s to %s, not %.24s", plain(least), plain(most), plain(value))
}
