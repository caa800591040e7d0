package store

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// ErrLayerGone reports a layer that a janitor has removed, as nothing held it.
var ErrLayerGone = errors.New("a layer has been removed")

// Layer is a stored set of changes to a tree of files.
type Layer struct {
	// ID is random, so no layer ever takes the place of one that is being removed.
	ID string `json:"id"`
	// SHA256 and StoredBytes are of the compressed stream.
	SHA256      string `json:"sha256"`
	StoredBytes int64  `json:"stored_bytes"`
	// Bytes is the room that its files take. Growth is that, less the room of those that it replaces or deletes.
	Bytes   int64 `json:"bytes"`
	Growth  int64 `json:"growth"`
	Entries int   `json:"entries"`
}

// Workspace is all the files that a job starts from, or keeps. The lowest layer comes first.
type Workspace struct {
	// Root lies over the image, and Layers are the workspace folder's.
	Root   []Layer `json:"root"`
	Layers []Layer `json:"layers"`
	// TemplateBytes is the part of Root's bytes that came with a template.
	TemplateBytes int64 `json:"template_bytes,omitempty"`
	// Environment is the plan.Environment of the job that kept it. A template's files have none.
	Environment json.RawMessage `json:"environment,omitempty"`
}

// All lists the layers of both trees.
func (w Workspace) All() []Layer { return slices.Concat(w.Root, w.Layers) }

// Holder keeps layers from the janitor.
type Holder struct {
	Queue, Name string
	// Job, if set, ends the hold when that job has finished. Otherwise it lasts until ReleaseLayers.
	Job string
}

// Holder holds layers until the claim's job has finished.
func (c Claim) Holder() Holder { return Holder{Queue: c.Queue, Name: "job/" + c.ID, Job: c.ID} }

const layeredPrefix = "layers/"

// IsLayered tells a Record.WorkspaceObject that names a Workspace from one that names an archive in the queue's bucket.
func IsLayered(workspaceObject string) bool { return strings.HasPrefix(workspaceObject, layeredPrefix) }

// These are the janitor's sets of holders that have lapsed, and of layers that nothing holds.
var (
	AgingLayerHolders = Aging{"sandpit_layer_holders", "created_at", `job IS NOT NULL AND NOT EXISTS (
		SELECT FROM sandpit_jobs j WHERE j.queue = sandpit_layer_holders.queue AND j.id = job AND (j.finished_at IS NULL OR j.workspace_object = name))`}
	AgingLayers = Aging{"sandpit_layers", "created_at", `NOT EXISTS (
		SELECT FROM sandpit_layer_holds h WHERE h.queue = sandpit_layers.queue AND h.layer = id)`}
)

const holdSQL = `
WITH holder AS (
    INSERT INTO sandpit_layer_holders (queue, name, job, workspace) VALUES ($1, $2, nullif($3, ''), $5)
    ON CONFLICT (queue, name) DO UPDATE SET workspace = excluded.workspace WHERE excluded.workspace IS NOT NULL
)
INSERT INTO sandpit_layer_holds (queue, holder, layer) SELECT $1, $2, unnest($4::text[]) ON CONFLICT DO NOTHING`

// batcher is a pool or a transaction.
type batcher interface {
	SendBatch(ctx context.Context, batch *pgx.Batch) pgx.BatchResults
}

// sendHold ends a batch, which is one transaction, with a hold.
func sendHold(ctx context.Context, db batcher, batch *pgx.Batch, holder Holder, layers []Layer, workspace []byte) error {
	ids := make([]string, len(layers))
	for i, layer := range layers {
		ids[i] = layer.ID
	}
	batch.Queue(holdSQL, holder.Queue, holder.Name, holder.Job, ids, workspace)
	err := db.SendBatch(ctx, batch).Close()
	if violatesKey(err) {
		return ErrLayerGone
	}
	return err
}

func violatesKey(err error) bool {
	server, ok := errors.AsType[*pgconn.PgError](err)
	return ok && server.Code == foreignKeyViolation
}

// batchFor spares a running job the wait for the disk. If a crash loses its hold, whatever was to outlast the job cannot be saved.
func batchFor(holder Holder) *pgx.Batch {
	var batch pgx.Batch
	if holder.Job != "" {
		batch.Queue(`SELECT set_config('synchronous_commit', 'off', true)`)
	}
	return &batch
}

// holdLayers is HoldLayers within a transaction.
func holdLayers(ctx context.Context, tx batcher, holder Holder, layers []Layer) error {
	return sendHold(ctx, tx, &pgx.Batch{}, holder, layers, nil)
}

// HoldLayers adds to what a holder holds, or returns ErrLayerGone. It is safe to repeat.
func (s *Store) HoldLayers(ctx context.Context, holder Holder, layers []Layer) error {
	return sendHold(ctx, s.pool, batchFor(holder), holder, layers, nil)
}

// AddLayer records a layer that is about to be stored, and holds it. It is safe to repeat.
func (s *Store) AddLayer(ctx context.Context, holder Holder, layer Layer) error {
	batch := batchFor(holder)
	batch.Queue(`INSERT INTO sandpit_layers (queue, id, sha256, stored_bytes, bytes) VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING`,
		holder.Queue, layer.ID, layer.SHA256, layer.StoredBytes, layer.Bytes)
	return sendHold(ctx, s.pool, batch, holder, []Layer{layer}, nil)
}

// ReleaseLayers ends all of a holder's holds.
func (s *Store) ReleaseLayers(ctx context.Context, queue, holder string) error {
	_, err := s.pool.Exec(ctx, `DELETE FROM sandpit_layer_holders WHERE queue = $1 AND name = $2`, queue, holder)
	return err
}

// KnownLayers gives those of the ids that have a row.
func (s *Store) KnownLayers(ctx context.Context, queue string, ids []string) ([]string, error) {
	rows, err := s.pool.Query(ctx, `SELECT id FROM sandpit_layers WHERE queue = $1 AND id = ANY ($2)`, queue, cleanAll(ids))
	if err != nil {
		return nil, err
	}
	return pgx.CollectRows(rows, pgx.RowTo[string])
}

// SaveWorkspace holds all of a workspace's layers, so that it needs no other workspace. It gives the name to Commit.
// The claim's epoch is in it, so an attempt that has lost its claim can overwrite nothing.
func (s *Store) SaveWorkspace(ctx context.Context, claim Claim, workspace Workspace) (name string, err error) {
	encoded, err := cleanJSON(workspace)
	if err != nil {
		return "", err
	}
	holder := Holder{Queue: claim.Queue, Name: layeredPrefix + claim.ID + "/" + strconv.FormatInt(claim.Epoch, 10), Job: claim.ID}
	return holder.Name, sendHold(ctx, s.pool, &pgx.Batch{}, holder, workspace.All(), encoded)
}

// Workspace reads what SaveWorkspace saved, or returns ErrNotFound.
func (s *Store) Workspace(ctx context.Context, queue, name string) (workspace Workspace, err error) {
	err = s.pool.QueryRow(ctx, `SELECT workspace FROM sandpit_layer_holders WHERE queue = $1 AND name = $2`, queue, name).Scan(&workspace)
	return workspace, notFound(err)
}
