package store

import (
	"context"
	_ "embed"
	"strings"

	"github.com/jackc/pgx/v5"
)

//go:embed cookbook.sql
var cookbook string

// Recipe is a question of cookbook.sql, which docs/sql.md offers to operators.
type Recipe struct{ Question, SQL string }

// Cookbook lists the recipes, so that the benchmark can time them.
func Cookbook() (recipes []Recipe) {
	for text := range strings.SplitSeq(strings.TrimSpace(cookbook), "\n\n") {
		question, query, _ := strings.Cut(text, "\n")
		recipes = append(recipes, Recipe{strings.TrimPrefix(question, "-- "), query})
	}
	return recipes
}

// Answer runs a recipe as psql would, and gives each row as its columns' text with spaces between.
func (s *Store) Answer(ctx context.Context, recipe Recipe) (lines []string, err error) {
	err = s.reports.run(ctx, summaries, func(ctx context.Context, tx pgx.Tx) error {
		rows, err := tx.Query(ctx, recipe.SQL, pgx.QueryExecModeSimpleProtocol)
		if err == nil {
			lines, err = pgx.CollectRows(rows, asLine)
		}
		return err
	})
	return lines, err
}

func asLine(row pgx.CollectableRow) (string, error) {
	var columns []string
	for _, value := range row.RawValues() {
		columns = append(columns, string(value))
	}
	return strings.TrimSpace(strings.Join(columns, " ")), nil
}
