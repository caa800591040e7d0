package client

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestPatienceStandsDuringASuspension(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var c clock
		var fired atomic.Bool
		defer c.afterFunc(10*time.Second, func() { fired.Store(true) })()
		time.Sleep(4 * time.Second)
		goOn := c.stand()
		time.Sleep(time.Minute)
		goOn()
		if time.Sleep(5 * time.Second); fired.Load() {
			t.Error("the suspension counted")
		}
		if time.Sleep(2 * time.Second); !fired.Load() {
			t.Error("the clock did not go on")
		}
	})
}
