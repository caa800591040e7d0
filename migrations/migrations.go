// Package migrations holds the database schema as numbered SQL files. A released file is never edited.
package migrations

import "embed"

// Files are the migrations, in goose's format. One that older replicas cannot work with must
// raise sandpit_compatibility.oldest_version to its own number.
//
//go:embed *.sql
var Files embed.FS
