// Package cell is the protocol between a worker or a janitor and a spawner. Package spawner is the
// other end, and package docker runs that in a container.
//
// A cell is a sandbox that a spawner makes inside its own container: a guest with new namespaces, a new
// cgroup and new storage, or a new gVisor kernel in such a cgroup.
//
// Each request has a connection of its own, with one message in each direction: a big-endian 32-bit
// length, and JSON. After the reply to Create, the spawner has given that connection to the guest and
// closed its own copy. So no byte of a job passes through it.
//
// A layer travels as a body: chunks with the same kind of length, the last of which is empty.
// A length of all ones has no chunk, and only shows that the sender is still there. The spawner
// lends the connection to a confined process for that.
//
// A worker on the daemon's machine connects to a socket in a folder that it has had mounted. Anyone else
// starts a tunnel in the container, an unprivileged process that joins yamux streams to the spawner's
// abstract socket. Janitors of other releases do so too, so List and Remove may never change.
//
// The spawner writes one line to its standard output once it listens. It exits when its standard input
// ends, and every cell with it.
package cell
