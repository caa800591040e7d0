// Package faults holds the tests that kill, freeze, drain and cut off real sandpit processes, one fault at a time.
//
// To cut a server off, its proxy closes every connection. To stall it, the proxy holds all bytes back and delivers them late.
// A restart of Docker is imitated by killing the containers and cutting the proxies, so the machine's daemon keeps running.
package faults
