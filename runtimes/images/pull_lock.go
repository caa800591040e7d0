package images

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
)

// LockPull waits until no other process that shares this user's cache folder is pulling the image. Look for the image again once it returns.
func LockPull(ctx context.Context, ref string) (unlock func(), err error) {
	shared, err := openCache("")
	if err != nil {
		return nil, err
	}
	name := fmt.Sprintf("pull-%.16x", sha256.Sum256([]byte(ref)))
	release, err := shared.lock(ctx, name, func() {})
	if err != nil {
		return nil, err
	}
	return func() {
		// There may be thousands. At worst, after a pull has failed, two processes try again at once.
		_ = os.Remove(filepath.Join(shared.dir, name+".lock"))
		release()
	}, nil
}
