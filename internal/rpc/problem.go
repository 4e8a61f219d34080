package rpc

// WrongStorage is the problem of a node whose snapshots no other could read.
const WrongStorage = "its storage is not the fleet's: give it the control host's snapshotter.storage"
