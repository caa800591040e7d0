// Package janitor removes what workers leave behind, with no help from them. Any number of
// janitors may sweep one deployment at once.
//
// A sweep has five parts, each of which runs by itself. Sandboxes and images need only Docker, and are swept every time, for the janitor's
// own host. So are live sandboxes, which need NATS and Postgres. Janitors take turns at queues, at most every 5 s, and at retention,
// at most every minute.
//
// A sandbox is overdue 15 s after its step's time limit and the starved time that is allowed for. A live one is overdue 10 minutes after
// its worker last put that off, and one with no job 30 minutes plus the longest job after its start. A cell's deadline is with its spawner,
// which is reached through docker exec, and any other sandbox carries its own. So neither a worker nor a server is needed to kill it.
// A spawner that is paused, or silent twice, goes with all its cells.
//
// Before it deletes a large job or an expired workspace, the janitor reads the queue's backlog to see whether a job needs it.
// If that takes over 5 minutes, the objects stay until the backlog is shorter. A job's row stays while its workspace is kept.
package janitor
