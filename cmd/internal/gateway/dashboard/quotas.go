package dashboard

import (
	"cmp"
	"context"
	"slices"

	"github.com/sandpit-run/sandpit/store"
)

// quotaTable has the queues that are nearest to a quota first.
type quotaTable struct {
	Rows []quotaRow
	// These count the queues that have no row too. Limited ones have a quota, and Reached ones are at one.
	Count, Limited, Reached int
	StoredBytes             int64
}

type quotaRow struct {
	store.QuotaUse
	// Gauges of quotas that are not set have no Limit.
	Gauges []gauge
	// fullest is the highest Percent of those that are, or -1.
	fullest float64
}

func newQuotaRow(queue store.QueueSettings, use store.QuotaUse) quotaRow {
	row := quotaRow{QuotaUse: use, fullest: -1}
	add := func(name string, used, limit float64, format func(float64) string) {
		shown := gauge{Name: name, Used: "0"}
		if used > 0 {
			shown.Used = format(used)
		}
		if limit > 0 {
			// Rounding must not make a quota look reached.
			if shown.Limit, shown.Percent = format(limit), share(used, limit); used < limit {
				shown.Percent = min(shown.Percent, 99.9)
			}
			row.fullest = max(row.fullest, shown.Percent)
		}
		row.Gauges = append(row.Gauges, shown)
	}
	add("CPU time today", use.CPUSToday*1000, float64(queue.CPUSPerDay)*1000, hours)
	add("Running jobs", float64(use.Running), float64(queue.MaxRunning), number)
	add("Live sandboxes", float64(use.Sandboxes), float64(queue.MaxSandboxes), number)
	add("Stored", float64(use.StoredBytes), float64(queue.StorageMB)*(1<<20), func(size float64) string { return inUnits(size, sizeUnits...) })
	return row
}

func (d *dashboard) quotas(ctx context.Context, page usagePage) (table quotaTable, err error) {
	queues, err := d.store.QueueSettings(ctx)
	if err != nil {
		return table, err
	}
	queues = slices.DeleteFunc(queues, func(queue store.QueueSettings) bool { return page.Queue != "" && page.Queue != queue.Queue })
	names := make([]string, len(queues))
	for i, queue := range queues {
		names[i] = queue.Queue
	}
	uses, err := d.store.QuotaUse(ctx, names)
	if err != nil {
		return table, err
	}
	for i, queue := range queues {
		row := newQuotaRow(queue, uses[i])
		table.Rows, table.StoredBytes = append(table.Rows, row), table.StoredBytes+row.StoredBytes
		if row.fullest >= 0 {
			table.Limited++
		}
		if row.fullest == 100 {
			table.Reached++
		}
	}
	slices.SortStableFunc(table.Rows, func(a, b quotaRow) int {
		return cmp.Or(cmp.Compare(b.fullest, a.fullest), cmp.Compare(b.CPUSToday, a.CPUSToday))
	})
	table.Count, table.Rows = len(table.Rows), firstOrAll(page, "quota", table.Rows)
	return table, nil
}
