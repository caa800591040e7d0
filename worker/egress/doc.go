// Package egress is the only way out of a sandbox: an HTTP and CONNECT proxy that runs in the worker.
//
// A request passes these checks in order, and the first that fails is its recorded reason:
//
//  1. The host and port are in the step's list and in the operator's. Nothing is resolved before that,
//     as a lookup can itself carry data out.
//  2. The job is within its caps.
//  3. The name is resolved once, and only addresses that pass the address check are dialled.
//  4. In a tunnel, the TLS server name or the Host header names the host that was asked for.
package egress
