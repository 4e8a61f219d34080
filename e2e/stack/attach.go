package stack

import (
	"os"
	"path/filepath"
	"time"

	"github.com/coppice/coppice/client"
)

// Attach is a user's view of a Coppice that something else runs, given the text of its
// client.env. Only Client, Command and Coppice work. Its files go in dir.
func Attach(dir string, clientEnv []byte) (*Stack, error) {
	s := &Stack{Options: Options{Program: Bin("coppice")}, DataDir: filepath.Join(dir, "data")}
	if err := os.MkdirAll(s.DataDir, 0o700); err != nil {
		return nil, err
	}
	if err := os.WriteFile(filepath.Join(s.DataDir, "client.env"), clientEnv, 0o600); err != nil {
		return nil, err
	}
	access, err := client.StackConfig(s.DataDir)
	if err != nil {
		return nil, err
	}
	access.RetryFor = Scaled(time.Minute)
	s.Client, err = client.New(access)
	return s, err
}
