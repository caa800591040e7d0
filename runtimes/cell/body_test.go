package cell_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandpit-run/sandpit/runtimes/cell"
)

type impatient struct{ net.Conn }

func (c impatient) Read(into []byte) (int, error) {
	if err := c.SetReadDeadline(time.Now().Add(cell.LongestSilence)); err != nil {
		return 0, err
	}
	return c.Conn.Read(into)
}

func TestAWriterThatWaitsForItsSourceIsNotSilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		from, to := net.Pipe()
		go func() {
			_ = cell.WriteBody(to, func(body io.Writer) error {
				time.Sleep(time.Hour)
				_, err := io.WriteString(body, "late")
				return err
			})
			time.Sleep(time.Hour)
			_ = to.Close()
		}()
		if got, err := io.ReadAll(cell.ReadBody(impatient{from})); err != nil || string(got) != "late" {
			t.Errorf("%q, %v", got, err)
		}
		_ = from.SetReadDeadline(time.Time{}) // Or else the next read fails.
		if rest, err := io.ReadAll(from); err != nil || len(rest) > 0 {
			t.Errorf("after the body: %q, %v", rest, err)
		}
	})
}

func TestABodyThatFailedIsCutShort(t *testing.T) {
	var sent bytes.Buffer
	err := cell.WriteBody(&sent, func(body io.Writer) error {
		_, _ = body.Write(make([]byte, 1<<20))
		return io.ErrNoProgress
	})
	if _, readErr := io.ReadAll(cell.ReadBody(&sent)); !errors.Is(err, io.ErrNoProgress) || !errors.Is(readErr, cell.ErrCutShort) {
		t.Errorf("the writer got %v, and the reader %v", err, readErr)
	}
}
