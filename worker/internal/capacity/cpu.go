package capacity

import (
	"bufio"
	"fmt"
	"io"
	"math"
	"os"
	"strconv"
	"strings"
)

// CPUTime is what a machine's CPUs have done since it started, in the kernel's ticks.
type CPUTime struct {
	Idle, Total int64
	CPUs        int
}

// usedSince is how many CPUs were busy, on average. Counters that stand still show no idle time.
func (t CPUTime) usedSince(before CPUTime) float64 {
	if t.Total <= before.Total {
		return math.Inf(1)
	}
	return max(1-float64(t.Idle-before.Idle)/float64(t.Total-before.Total), 0) * float64(t.CPUs)
}

// ReadCPU reads the counters of the machine that this process runs on. They are the same inside a container.
func ReadCPU() (CPUTime, error) {
	file, err := os.Open("/proc/stat")
	if err != nil {
		return CPUTime{}, err
	}
	defer file.Close()
	return parseCPU(file)
}

// parseCPU counts a wait for the disk as busy, as more jobs would only lengthen it.
func parseCPU(stat io.Reader) (t CPUTime, err error) {
	// The later columns repeat time that these already hold.
	const idleColumn, columns = 3, 8
	for lines := bufio.NewScanner(stat); lines.Scan() && strings.HasPrefix(lines.Text(), "cpu"); {
		sums, isSum := strings.CutPrefix(lines.Text(), "cpu ")
		if !isSum {
			t.CPUs++
			continue
		}
		fields := strings.Fields(sums)
		for column, field := range fields[:min(len(fields), columns)] {
			ticks, err := strconv.ParseInt(field, 10, 64)
			if err != nil {
				return t, fmt.Errorf("read /proc/stat: %w", err)
			}
			if t.Total += ticks; column == idleColumn {
				t.Idle = ticks
			}
		}
	}
	if t.CPUs == 0 || t.Total == 0 {
		return t, fmt.Errorf("/proc/stat counts %d ticks on %d CPUs", t.Total, t.CPUs)
	}
	return t, nil
}
