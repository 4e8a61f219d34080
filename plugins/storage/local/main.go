// The storage plugin "local" keeps each object as a file under one directory.
package main

import "github.com/coppice/coppice/plugins/storage"

func main() {
	storage.Serve(&store{})
}
