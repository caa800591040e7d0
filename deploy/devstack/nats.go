package devstack

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/sandpit-run/sandpit/runtimes/poll"
)

// maxStore is far above any disk in use. Streams reserve their caps up front, so a bound taken from the free space
// would refuse empty queues on a small disk.
const maxStore = 1 << 44

// NATS is a JetStream server inside this process.
type NATS struct {
	// URL includes the credentials.
	URL    string
	server *server.Server
}

// StartNATS starts NATS without the rest of a Stack. The caller ensures that no other process uses cfg.Dir.
func StartNATS(ctx context.Context, cfg Config) (*NATS, error) {
	n := &NATS{}
	if err := n.start(ctx, cfg); err != nil {
		return nil, fmt.Errorf("embedded NATS: %w", err)
	}
	return n, nil
}

func (n *NATS) start(ctx context.Context, cfg Config) error {
	dir, err := openStateDir(cfg.Dir, "nats")
	if err != nil {
		return err
	}
	password, err := dir.password()
	if err != nil {
		return err
	}
	return dir.listen(func(port int) error {
		n.URL = fmt.Sprintf("nats://%s:%s@%s:%d", userName, password, loopback, port)
		return n.serve(ctx, cfg.log(), &server.Options{
			ServerName: "sandpit", Host: loopback, Port: port, Username: userName, Password: password,
			JetStream: true, StoreDir: string(dir), SyncAlways: !cfg.NoSync, JetStreamMaxStore: maxStore,
			JetStreamMaxMemory: -1, NoSigs: true, AuthTimeout: 10,
		})
	})
}

func (n *NATS) serve(ctx context.Context, log *slog.Logger, options *server.Options) (err error) {
	if n.server, err = server.NewServer(options); err != nil {
		return err
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	n.server.SetLogger(natsLog{log: log.With("component", "nats"), fail: fail}, false, false)
	n.server.Start()
	err = poll.Until(ctx, func() (bool, error) { return n.server.ReadyForConnections(time.Millisecond), nil })
	if err != nil {
		n.Close()
	}
	return err
}

// failure is why JetStream takes no more writes. After one failed write, as on a full disk, it stays so until a restart.
func (n *NATS) failure() error {
	if !n.server.JetStreamEnabled() {
		return errors.New("JetStream has shut down")
	}
	// A stream that is just being made or deleted counts as unhealthy too, but needs no restart.
	for _, fault := range n.server.Healthz(&server.HealthzOptions{Details: true}).Errors {
		if strings.Contains(fault.Error, "write error") {
			return errors.New(fault.Error)
		}
	}
	return nil
}

// Close returns once the server has stopped.
func (n *NATS) Close() {
	n.server.Shutdown()
	n.server.WaitForShutdown()
}

// natsLog passes on the server's errors. The server reports a failed start only through its logger.
type natsLog struct {
	log  *slog.Logger
	fail context.CancelCauseFunc
}

func (l natsLog) Fatalf(format string, args ...any) {
	message := fmt.Sprintf(format, args...)
	if strings.Contains(message, "address already in use") {
		l.fail(errPortTaken)
		return
	}
	l.fail(errors.New(message))
}

func (l natsLog) Errorf(format string, args ...any) { l.log.Warn(fmt.Sprintf(format, args...)) }
func (l natsLog) Warnf(format string, args ...any)  { l.log.Debug(fmt.Sprintf(format, args...)) }
func (natsLog) Noticef(string, ...any)              {}
func (natsLog) Debugf(string, ...any)               {}
func (natsLog) Tracef(string, ...any)               {}
