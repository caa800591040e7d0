// Package guest is the worker's end of the one byte stream that leads into a sandbox. Every runtime
// starts sandpit-guest in its own way, and hands the stream to Connect.
//
// The stream carries frames (package wire). The worker sends one request at a time, and the guest
// (package agent) ends each with one reply:
//
//	worker                               guest
//	Setup                            →   Reply, once an interpreter that starts ahead is waiting
//	Load, a tar body, a files body   →   Reply
//	Exec, a stdin body               →   Output..., Tail..., Reply with the outcome
//	Collect or Export                →   a tar body, Reply
//	Scrub                            →   Reply
//
// During an Exec both sides also send the frames of channels, one for each connection to the proxy.
// Each channel has its own window, so none can hold up another, or output.
//
// The guest is not trusted. The worker bounds every frame, total and wait, and checks every path.
// On any fault it closes the stream, at which the guest exits and the sandbox with it.
package guest
