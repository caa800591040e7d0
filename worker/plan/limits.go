package plan

import (
	"cmp"
	"math"
	"strconv"

	"github.com/sandpit-run/sandpit/jobs"
)

// maxJobOutputBytes bounds the sum of the steps' output_bytes, as a worker holds a result in memory.
const maxJobOutputBytes = 64 << 20

// limitsLayer is one set of limits that the job asks for, with the name of its field for errors.
type limitsLayer struct {
	field string
	jobs.Limits
}

// limits works out a step's limits. A limit that the job sets is granted or refused, and only defaults are lowered to fit.
func (p planner) limits(step Step, d draft) (jobs.Limits, error) {
	runDefaults := lower(Overlay(p.offer.Limits, p.profile.Limits), p.offer.MaxLimits)
	defaults, ceilings := runDefaults, p.offer.MaxLimits
	var layers []limitsLayer
	if step.Kind == jobs.KindBuild {
		ceilings = p.offer.MaxBuildLimits
		defaults = lower(Overlay(p.offer.BuildLimits, p.profile.BuildLimits), ceilings)
		layers = append(layers, limitsLayer{"build_limits", p.job.BuildLimits})
	}
	if step.Kind == jobs.KindRun || step.AlsoRuns {
		layers = append(layers, limitsLayer{"limits", p.job.Limits})
	}
	if err := CheckCeilings(d.field+".limits", d.Limits, ceilings); err != nil {
		return jobs.Limits{}, err
	}
	layers = append(layers, limitsLayer{d.field + ".limits", d.Limits})

	var set jobs.Limits
	sizeField, cpusField := layers[0].field, ""
	for _, layer := range layers {
		set = Overlay(set, layer.Limits)
		if layer.MemoryMB > 0 || layer.DiskMB > 0 {
			sizeField = layer.field
		}
		if layer.CPUs > 0 {
			cpusField = layer.field + ".cpus"
		}
	}
	if hostCPUs := float64(p.offer.CPUs); hostCPUs > 0 {
		if set.CPUs > hostCPUs {
			return jobs.Limits{}, notOffered(cpusField, "%s is more than the %d CPUs of the worker's host", number(set.CPUs), p.offer.CPUs)
		}
		defaults.CPUs = min(defaults.CPUs, hostCPUs)
	}
	limits := Overlay(defaults, set)
	capacity := p.offer.CapacityMB
	if step.Kind == jobs.KindBuild && capacity > 0 {
		floor := Overlay(lower(runDefaults, defaults), set)
		if p.onDisk {
			limits.MemoryMB = max(min(limits.MemoryMB, capacity), floor.MemoryMB)
		} else {
			limits = shrink(limits, floor, capacity)
		}
	}
	switch {
	case capacity == 0:
	case p.onDisk && limits.MemoryMB > capacity:
		return jobs.Limits{}, notOffered(sizeField, "memory_mb %d is more than the worker's capacity of %d MB", limits.MemoryMB, capacity)
	case !p.onDisk && limits.MemoryMB+limits.DiskMB > capacity:
		return jobs.Limits{}, notOffered(sizeField, "memory_mb %d and disk_mb %d together are more than the worker's capacity of %d MB",
			limits.MemoryMB, limits.DiskMB, capacity)
	}
	return limits, nil
}

// shrink moves memory and disk towards their floors, in proportion, until they fit the capacity.
func shrink(limits, floor jobs.Limits, capacityMB int) jobs.Limits {
	spareMemory, spareDisk := limits.MemoryMB-floor.MemoryMB, limits.DiskMB-floor.DiskMB
	spare := spareMemory + spareDisk
	excess := min(limits.MemoryMB+limits.DiskMB-capacityMB, spare)
	if excess > 0 {
		fromMemory := excess * spareMemory / spare
		limits.MemoryMB -= fromMemory
		limits.DiskMB -= excess - fromMemory
	}
	return limits
}

func (p planner) checkTotals(steps []Step) error {
	var seconds float64
	var outputBytes int
	for _, step := range steps {
		seconds += step.Limits.TimeoutS
		outputBytes += step.Limits.OutputBytes
	}
	if outputBytes > maxJobOutputBytes {
		return invalid("steps", "their output_bytes come to %d, and the limit for one job is %d", outputBytes, maxJobOutputBytes)
	}
	if seconds > p.offer.MaxJobS {
		return notOffered("steps", "their timeout_s come to %s, and the operator's ceiling for one job is %s", number(seconds), number(p.offer.MaxJobS))
	}
	return nil
}

// CheckCeilings names the first limit that is above its ceiling.
func CheckCeilings(field string, limits, ceilings jobs.Limits) error {
	for _, limit := range []struct {
		key            string
		value, ceiling float64
	}{
		{"timeout_s", limits.TimeoutS, ceilings.TimeoutS},
		{"cpu_s", limits.CPUS, cmp.Or(ceilings.CPUS, math.Inf(1))},
		{"memory_mb", float64(limits.MemoryMB), float64(ceilings.MemoryMB)},
		{"cpus", limits.CPUs, ceilings.CPUs},
		{"pids", float64(limits.Pids), float64(ceilings.Pids)},
		{"disk_mb", float64(limits.DiskMB), float64(ceilings.DiskMB)},
		{"output_bytes", float64(limits.OutputBytes), float64(ceilings.OutputBytes)},
	} {
		if limit.value > limit.ceiling {
			return notOffered(field+"."+limit.key, "%s is above the operator's ceiling of %s", number(limit.value), number(limit.ceiling))
		}
	}
	return nil
}

// Overlay takes each limit from top, unless it is unset there.
func Overlay(base, top jobs.Limits) jobs.Limits {
	return jobs.Limits{
		TimeoutS:    cmp.Or(top.TimeoutS, base.TimeoutS),
		CPUS:        cmp.Or(top.CPUS, base.CPUS),
		MemoryMB:    cmp.Or(top.MemoryMB, base.MemoryMB),
		CPUs:        cmp.Or(top.CPUs, base.CPUs),
		Pids:        cmp.Or(top.Pids, base.Pids),
		DiskMB:      cmp.Or(top.DiskMB, base.DiskMB),
		OutputBytes: cmp.Or(top.OutputBytes, base.OutputBytes),
	}
}

// lower takes the lower of each limit. Only cpu_s can be unset, which means that there is none.
func lower(a, b jobs.Limits) jobs.Limits {
	return jobs.Limits{
		TimeoutS:    min(a.TimeoutS, b.TimeoutS),
		CPUS:        cmp.Or(min(a.CPUS, b.CPUS), a.CPUS, b.CPUS),
		MemoryMB:    min(a.MemoryMB, b.MemoryMB),
		CPUs:        min(a.CPUs, b.CPUs),
		Pids:        min(a.Pids, b.Pids),
		DiskMB:      min(a.DiskMB, b.DiskMB),
		OutputBytes: min(a.OutputBytes, b.OutputBytes),
	}
}

func number(value float64) string { return strconv.FormatFloat(value, 'f', -1, 64) }
