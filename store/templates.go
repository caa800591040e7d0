package store

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
)

// What a queue may keep.
const (
	MaxTemplates = 10_000
	// KeptVersions is how many versions of a template stay. A build past that removes the oldest.
	KeptVersions = 20

	maxTemplateSteps      = 2000
	maxTemplateStepsBytes = 20 << 30
)

// ErrTooManyTemplates refuses a new name.
var ErrTooManyTemplates = fmt.Errorf("the queue has %d templates, which is the limit; remove one first", MaxTemplates)

// AgingTemplateSteps are the cached steps of templates' builds.
var AgingTemplateSteps = Aging{"sandpit_template_steps", "used_at", "true"}

// Template is one version of a template.
type Template struct {
	Queue   string `json:"queue"`
	Name    string `json:"name"`
	Version int    `json:"version"`
	Image   string `json:"image" doc:"The image that it lies on: a default one by its name, or another by its digest."`
	// Named is the name that the allow list judges. It is empty for a default image.
	Named string `json:"-"`
	// Env, Dir and User are what its Dockerfiles have set, and nothing of the image's.
	Env       []string  `json:"env"`
	Dir       string    `json:"workdir"`
	User      string    `json:"-"`
	Root      []Layer   `json:"-"`
	Workspace []Layer   `json:"-"`
	Bytes     int64     `json:"bytes" doc:"What its layers take in the object store. Versions and templates share layers."`
	BuildID   string    `json:"build_id" doc:"The job that built it."`
	BuiltAt   time.Time `json:"built_at"`
}

// Ref is name:version.
func (t Template) Ref() string { return fmt.Sprint(t.Name, ":", t.Version) }

const templateColumns = `queue, name, version, image, named, env, dir, run_as, root, workspace, bytes, build_id, built_at`

// Template gives one of a queue's templates, or ErrNotFound. Version 0 is the latest.
func (s *Store) Template(ctx context.Context, queue, name string, version int) (Template, error) {
	return oneRow[Template](ctx, s, `SELECT `+templateColumns+` FROM sandpit_templates
		WHERE queue = $1 AND name = $2 AND $3::integer IN (0, version) ORDER BY version DESC LIMIT 1`, queue, name, version)
}

// TemplateSummary is the latest version of a template, and the numbers of all that are kept.
type TemplateSummary struct {
	Queue    string    `json:"queue"`
	Name     string    `json:"name"`
	Version  int       `json:"version"`
	Versions []int     `json:"versions" doc:"All that are kept, the oldest first."`
	Image    string    `json:"image"`
	Bytes    int64     `json:"bytes"`
	BuildID  string    `json:"build_id"`
	BuiltAt  time.Time `json:"built_at"`
}

// Templates lists a queue's templates by name.
func (s *Store) Templates(ctx context.Context, queue string) ([]TemplateSummary, error) {
	return allRows[TemplateSummary](ctx, s, `
		SELECT queue, name, version, versions, image, bytes, build_id, built_at
		FROM (SELECT name, max(version) AS version, array_agg(version ORDER BY version) AS versions
		      FROM sandpit_templates WHERE queue = $1 GROUP BY name) latest
		JOIN sandpit_templates USING (name, version) WHERE queue = $1 ORDER BY name`, queue)
}

// RemoveTemplate removes one version, or with 0 all of them. It gives those that it removed, or ErrNotFound.
func (s *Store) RemoveTemplate(ctx context.Context, queue, name string, version int) (versions []int, err error) {
	err = s.pool.QueryRow(ctx, `
		WITH removed AS (DELETE FROM sandpit_templates WHERE queue = $1 AND name = $2 AND $3::integer IN (0, version) RETURNING version)
		SELECT array_agg(version ORDER BY version) FROM removed`, queue, name, version).Scan(&versions)
	if err == nil && len(versions) == 0 {
		err = ErrNotFound
	}
	return versions, err
}

// lockTemplatesSQL has one queue's changes take turns, so that its counts hold.
const lockTemplatesSQL = `SELECT pg_advisory_xact_lock(hashtext('sandpit_templates'), hashtext($1))`

const nextVersionSQL = `
INSERT INTO sandpit_template_names AS n (queue, name, last_version)
SELECT $1, $2, 1 WHERE (SELECT count(DISTINCT name) FROM sandpit_templates WHERE queue = $1 AND name <> $2) < $3
ON CONFLICT (queue, name) DO UPDATE SET last_version = n.last_version + 1 RETURNING last_version`

// AddTemplate records the next version of a template, which the claim's job has built. It gives ErrFenced if the claim is
// lost, and the same version again if that job has recorded one already.
func (s *Store) AddTemplate(ctx context.Context, claim Claim, t Template) (version int, err error) {
	err = pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, lockTemplatesSQL, claim.Queue); err != nil {
			return err
		}
		// An id can be used again once its job has left the history.
		err := tx.QueryRow(ctx, `
			SELECT (SELECT coalesce(max(version), 0) FROM sandpit_templates WHERE queue = $1 AND name = $4 AND build_id = $2
			        AND built_at > j.submitted_at - interval '1 minute')
			FROM sandpit_jobs j WHERE queue = $1 AND id = $2 AND epoch = $3 FOR SHARE`, claim.Queue, claim.ID, claim.Epoch, t.Name).Scan(&version)
		if errors.Is(err, pgx.ErrNoRows) {
			return ErrFenced
		}
		if err != nil || version > 0 {
			return err
		}
		if err = tx.QueryRow(ctx, nextVersionSQL, claim.Queue, t.Name, MaxTemplates).Scan(&version); errors.Is(err, pgx.ErrNoRows) {
			return ErrTooManyTemplates
		} else if err != nil {
			return err
		}
		layers, holder := slices.Concat(t.Root, t.Workspace), Holder{Queue: claim.Queue}
		err = tx.QueryRow(ctx, `
			WITH trimmed AS (
			    DELETE FROM sandpit_templates WHERE queue = $1 AND name = $2 AND version IN (
			        SELECT version FROM sandpit_templates WHERE queue = $1 AND name = $2 ORDER BY version DESC OFFSET $13)
			)
			INSERT INTO sandpit_templates (queue, name, version, image, named, env, dir, run_as, root, workspace, bytes, build_id)
			VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12) RETURNING holder`,
			claim.Queue, t.Name, version, t.Image, t.Named, append([]string{}, t.Env...), t.Dir, t.User,
			layerList(t.Root), layerList(t.Workspace), storedBytes(layers), claim.ID, KeptVersions-1).Scan(&holder.Name)
		if err != nil {
			return err
		}
		return holdLayers(ctx, tx, holder, layers)
	})
	return version, refused(err)
}

// layerList is JSON as text, which needs no prepared statement to be sent.
func layerList(layers []Layer) string {
	text, _ := json.Marshal(append([]Layer{}, layers...)) // It holds only numbers and strings.
	return string(text)
}

func storedBytes(layers []Layer) (total int64) {
	for _, layer := range layers {
		total += layer.StoredBytes
	}
	return total
}

// TemplateStep gives the layers that a build's step with this key has left, and has the claim's job hold them. It gives ErrNotFound if there is none.
func (s *Store) TemplateStep(ctx context.Context, claim Claim, key string) (left Workspace, err error) {
	err = pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		err := tx.QueryRow(ctx, `UPDATE sandpit_template_steps SET used_at = now() WHERE queue = $1 AND key = $2 RETURNING root, workspace`,
			claim.Queue, key).Scan(&left.Root, &left.Layers)
		if err != nil {
			return notFound(err)
		}
		return holdLayers(ctx, tx, claim.Holder(), left.All())
	})
	if errors.Is(err, ErrLayerGone) {
		err = ErrNotFound
	}
	return left, err
}

const trimTemplateStepsSQL = `
DELETE FROM sandpit_template_steps WHERE queue = $1 AND key IN (
    SELECT key FROM (
        SELECT key, count(*) OVER newer AS count, sum(added) OVER newer AS bytes FROM sandpit_template_steps
        WHERE queue = $1 WINDOW newer AS (ORDER BY used_at DESC ROWS UNBOUNDED PRECEDING)
    ) ranked WHERE count > $2 OR bytes > $3::bigint)`

// SaveTemplateStep records what a step has made of the layers before it, in place of anything under its key.
// Past the queue's bounds, the steps that were used longest ago go.
func (s *Store) SaveTemplateStep(ctx context.Context, queue, key string, before, after Workspace) error {
	layers, earlier := after.All(), before.All()
	added := slices.DeleteFunc(slices.Clone(layers), func(layer Layer) bool { return slices.Contains(earlier, layer) })
	return pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		holder := Holder{Queue: queue}
		var batch pgx.Batch
		batch.Queue(lockTemplatesSQL, queue)
		batch.Queue(`DELETE FROM sandpit_template_steps WHERE queue = $1 AND key = $2`, queue, key)
		batch.Queue(trimTemplateStepsSQL, queue, maxTemplateSteps-1, maxTemplateStepsBytes-storedBytes(added))
		batch.Queue(`INSERT INTO sandpit_template_steps (queue, key, root, workspace, added) VALUES ($1, $2, $3, $4, $5) RETURNING holder`,
			queue, key, layerList(after.Root), layerList(after.Layers), storedBytes(added),
		).QueryRow(func(row pgx.Row) error { return row.Scan(&holder.Name) })
		if err := tx.SendBatch(ctx, &batch).Close(); err != nil {
			return err
		}
		return holdLayers(ctx, tx, holder, layers)
	})
}
