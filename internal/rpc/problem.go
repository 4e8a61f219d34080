package rpc

// WrongStorage is the problem of a node whose snapshots no other could read.
const WrongStorage = "its storage is not the fleet's: give it the control host's snapshotter.storage"

// ForeignStorage is why a control plane that does not own its bucket is refused.
const ForeignStorage = "the storage belongs to another control plane: give this one its own snapshotter.storage, or stop the other and run `coppice storage recover` to take it over"
