package devstack

func (n *NATS) SyncsAlways() bool { return n.server.JetStreamConfig().SyncAlways }
